"""Splits each group's collectives into waiting and transfer, and finds `slow_network`."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct, structs

from otelprof.analysis.claims.candidate import TRANSFER, WAITING, Candidate, Claim, Selection
from otelprof.analysis.detectors.joined import Joined, joined
from otelprof.analysis.detectors.segmentation import longest_stretch_above
from otelprof.analysis.wording import duration, format_bytes, ranks_called
from otelprof.tables.run import Run

# Transfers of one size vary by less than this factor.
_SLOWER = 1.5
_LEAST_SHARE = 0.05
_LEAST_STEPS = 8
_ADVICE = (
    "Test that group's links with nccl-tests, and look for errors on its ports, other traffic on them, "
    "or a fall back from RDMA to sockets in NCCL_DEBUG=INFO."
)
_Key = tuple[str, str]


class Collectives(Struct):
    """The collectives of one kind in one group, in the steps of one name."""

    name: str
    process_group: str
    description: str
    kind: str
    ranks: list[int]
    calls_per_step: float
    bytes_per_step: float
    # On the average rank. These three are `None` unless all the ranks have timed it.
    wait_ns_per_step: float | None
    transfer_ns_per_step: float | None
    bus_bytes_per_second: float | None
    # The ranks that the others waited for most often, each with how often.
    came_last: list[tuple[int, int]]


def _bus_bandwidth(kind: str, size: int, bytes: float, time_ns: float | None) -> float | None:
    """As nccl-tests define it, so that it can be set against a link's speed, whatever the group's size."""
    factor = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}.get(kind)
    return (
        bytes * (factor * (size - 1) / size if factor else 1) / time_ns * 1e9 if bytes and time_ns else None
    )


def _description(steps: Joined, key: _Key) -> str:
    groups = steps.processes[steps.members[key][0]].trail.groups
    return next(
        (each.description for each in groups if each.name == key[0] and each.description != "undefined"), ""
    )


def figures(run: Run) -> list[Collectives]:
    """The costliest first."""
    if (steps := joined(run)) is None:
        return []
    found = []
    for key, by_number in steps.transfers.items():
        weights = {
            number: weight
            for number, weight in zip(steps.numbers, steps.weights, strict=True)
            if number in by_number
        }
        timed = {number: time for number in weights if (time := steps.transfer_ns(key, number)) is not None}
        if not weights:
            continue
        # The steps that were timed stand for the others.
        scale = sum(weights.values()) / (sum(map(weights.__getitem__, timed)) or 1) / steps.count
        transfer = scale * sum(weights[number] * time for number, time in timed.items())
        whole = scale * sum(
            weights[number] * by_number[number].time_ns / by_number[number].ranks for number in timed
        )
        moved = scale * sum(weights[number] * by_number[number].sums.bytes for number in timed)
        last = Counter(each % len(steps.processes) for number in timed for each in by_number[number].shortest)
        size = next(iter(by_number.values())).sums.group_size or len(steps.members[key])
        found.append(
            Collectives(
                name=steps.name,
                process_group=key[0],
                description=_description(steps, key),
                kind=key[1],
                ranks=[steps.processes[at].rank for at in steps.members[key]],
                calls_per_step=sum(
                    weight * by_number[number].sums.calls for number, weight in weights.items()
                )
                / steps.count,
                bytes_per_step=sum(
                    weight * by_number[number].sums.bytes for number, weight in weights.items()
                )
                / steps.count,
                wait_ns_per_step=whole - transfer if timed else None,
                transfer_ns_per_step=transfer if timed else None,
                bus_bytes_per_second=_bus_bandwidth(key[1], size, moved, transfer),
                came_last=[(steps.processes[at].rank, count) for at, count in last.most_common(3)],
            )
        )
    return sorted(
        found,
        key=lambda each: (
            -(each.wait_ns_per_step or 0) - (each.transfer_ns_per_step or 0),
            -each.bytes_per_step,
        ),
    )


def find(run: Run) -> Iterator[Candidate]:
    if (steps := joined(run)) is None:
        return
    series = {key: own for key in steps.transfers if len((own := _times(steps, key))[1]) >= _LEAST_STEPS}
    alike = defaultdict(list)
    for key, (size, times) in series.items():
        alike[_description(steps, key), key[1], len(steps.members[key]), size].append(
            statistics.median(times.values())
        )
    usual_step = statistics.median(step[0].own_ns + step[0].waiting_ns for step in steps.steps)
    for key, (size, times) in series.items():
        early = statistics.median(list(times.values())[: max(len(times) // 5, _LEAST_STEPS // 2)])
        peers = statistics.median_low(alike[_description(steps, key), key[1], len(steps.members[key]), size])
        for usual, is_change in ((early, True), (peers, False)):
            limit = max(_SLOWER * usual, usual + _LEAST_SHARE * usual_step)
            # A transfer on the host also takes longer while its threads wait for a core.
            without_waits = [time - _host_wait(steps, key, at) for at, time in times.items()]
            if not (spell := longest_stretch_above(without_waits, limit)):
                continue
            slow = dict(list(times.items())[spell.start : spell.stop])
            if found := _describe(run, steps, key, size, slow, usual, is_change):
                yield found
                break


def _times(steps: Joined, key: _Key) -> tuple[int, dict[int, int]]:
    """A step's commonest number of bytes, and the transfer of each such step by its place in the join."""
    by_number = steps.transfers[key]
    ((size, _),) = Counter(each.sums.bytes for each in by_number.values()).most_common(1)
    times = ((at, steps.transfer_ns(key, number)) for at, number in enumerate(steps.numbers))
    return size, {at: time for at, time in times if time and by_number[steps.numbers[at]].sums.bytes == size}


def _host_wait(steps: Joined, key: _Key, at: int) -> float:
    samples = (steps.steps[at][index] for index in steps.members[key][:8])
    return max(each.host_ns * (each.own_ns + each.waiting_ns) / max(each.own_ns, 1) for each in samples)


def _describe(
    run: Run, steps: Joined, key: _Key, size: int, times: dict[int, int], usual: float, is_change: bool
) -> Candidate | None:
    # Only what is not hidden behind work costs anything.
    exposed = {
        at: min(time - usual, *(steps.steps[at][index].waiting_ns for index in steps.members[key]))
        for at, time in times.items()
    }
    first, last = min(times), max(times)
    lost = statistics.fmean(exposed.values()) * sum(steps.weights[first : last + 1])
    if lost < _LEAST_SHARE / 5 * run.time_ns:
        return None
    ranks, now = [steps.processes[at].rank for at in steps.members[key]], statistics.median(times.values())
    old, new = (_bus_bandwidth(key[1], len(ranks), size, each) for each in (usual, now))
    group = " ".join(
        filter(
            None, ["group" if key[0] else "", _description(steps, key) or key[0], f"({ranks_called(ranks)})"]
        )
    )
    numbers = steps.numbers[first], steps.numbers[last]
    rows = Selection(
        ranks=tuple(ranks), name=steps.name, steps=numbers, phases=("collective",), part=TRANSFER
    )
    return Candidate(
        kind="slow_network",
        title=f"{key[1]} of {format_bytes(size)} a step in {group} takes {duration(now)} with no "
        f"waiting, against {duration(usual)} "
        f"{f'before step {steps.numbers[first]}' if is_change else 'in like groups'}."
        + (f" Its bus bandwidth is {new / 1e9:.3g} GB/s, against {old / 1e9:.3g}." if old and new else ""),
        advice=_ADVICE,
        steps=numbers,
        ranks=ranks,
        subject=f"{key[1]} in {key[0]}" if key[0] else key[1],
        step_name=steps.name,
        claims=[Claim(rows, lost, ranks[0])],
        # Ranks outside the group wait for it in their own collectives.
        mirrors=[Claim(structs.replace(rows, ranks=(), part=WAITING), lost, ranks[0])],
    )
