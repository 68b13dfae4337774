"""`late_rank` and `imbalance`: a step lasts as long as the most work that any rank has in it."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import DEVICE_IDLE, WAITING, Candidate, Claim, Selection, host_wait
from otelprof.analysis.detectors import kernels
from otelprof.analysis.detectors.growth import Growth
from otelprof.analysis.detectors.joined import Joined, joined
from otelprof.analysis.detectors.segmentation import longest_stretch_above
from otelprof.analysis.wording import duration
from otelprof.tables.collectives import ranks_in
from otelprof.tables.merging import merged
from otelprof.tables.process import Process
from otelprof.tables.rows import COMPUTING, Row, total
from otelprof.tables.run import Run

# Of a step. Ranks that do the same work differ by less.
_LEAST_SHARE = 0.05
# Where nothing explains it, lateness that rotates may be a shared machine's noise.
_LEAST_UNEXPLAINED_SHARE = 0.15
_LEAST_TURNS = 6
# A mean over this many ranks is as good as one over thousands.
_COMPARED = 16
_REASONS = {
    "inputs": (
        "has the largest inputs",
        "Even out the ranks' batches. If samples differ in length, pack or bucket them across ranks.",
    ),
    "gc": (
        "is collecting garbage",
        "Call gc.disable(), and gc.collect() every few steps, on the same step on every rank.",
    ),
    "data": (
        "waits for data",
        "Load further ahead with the DataLoader's prefetch_factor, or make the slow samples cheaper.",
    ),
    "unknown": (
        "has more work, with inputs of the same size",
        "Look for work that depends on the data, such as routing to experts.",
    ),
}


def find(run: Run) -> Iterator[Candidate]:
    steps = joined(run)
    if steps is None or steps.count < 2:
        return
    own = [[each.own_ns for each in step] for step in steps.steps]
    typical = [statistics.median_low(each) for each in own]
    least = _LEAST_SHARE * statistics.median(step[0].own_ns + step[0].waiting_ns for step in steps.steps)
    spells = {}
    for index in range(len(steps.processes)):
        lateness = [step[index] - usual for step, usual in zip(own, typical, strict=True)]
        if spell := longest_stretch_above(lateness, least):
            spells[index] = spell
    for together in _overlapping(spells):
        if found := _late_ranks(steps, own, together):
            yield found
    if found := _imbalance(steps, [at for at in range(len(steps.processes)) if at not in spells], least):
        yield found


def _overlapping(spells: dict[int, range]) -> list[dict[int, range]]:
    """Ranks whose spells overlap by half of the shorter one are late together."""
    groups: list[dict[int, range]] = []
    start = stop = 0
    for index, spell in sorted(spells.items(), key=lambda item: item[1].start):
        if 2 * (min(stop, spell.stop) - spell.start) < min(len(spell), stop - start) or not groups:
            groups.append({})
            start = stop = spell.start
        groups[-1][index] = spell
        stop = max(stop, spell.stop)
    return groups


def _saved(steps: Joined, gains: dict[int, float]) -> float:
    """Over the whole run. Nothing is saved beyond what the others waited: the rest was hidden by overlap."""

    def waited(at: int) -> int:
        longest, in_collectives = max(each.waiting_ns for each in steps.steps[at]), steps.waited_ns(at)
        return longest if in_collectives is None else min(longest, in_collectives)

    # Work after a step's last collective is waited for in the next step.
    following = {min(at + 1, len(steps.numbers) - 1) for at in gains}
    return min(
        sum(steps.weights[at] * gain for at, gain in gains.items()),
        sum(steps.weights[at] * waited(at) for at in following | gains.keys()),
    )


def _late_ranks(steps: Joined, own: list[list[int]], spells: dict[int, range]) -> Candidate | None:
    spell = range(min(each.start for each in spells.values()), max(each.stop for each in spells.values()))
    # A few noisy steps at the start do not make it a change.
    is_from_start = spell.start <= len(own) // 20 + 1
    spell = range(spell.stop) if is_from_start else spell
    late = sorted((steps.processes[at] for at in spells), key=lambda each: each.rank)
    others = [at for at in range(len(steps.processes)) if at not in spells]
    is_stage = steps.is_pipeline and is_from_start and _is_stage(late, steps.processes)
    if not others:
        return None
    # Mending a heavy stage moves its extra work to the other stages. Mending a slow worker removes that work.
    ideal = [statistics.fmean(each) if is_stage else max(each[at] for at in others) for each in own]
    saved, count = (
        _saved(steps, {at: max(own[at]) - ideal[at] for at in spell}),
        sum(steps.weights[spell.start : spell.stop]),
    )
    usual = statistics.median(max(own[at]) for at in spell)
    if saved < 0.5 * _LEAST_SHARE * usual * count:
        return None
    numbers = (steps.numbers[spell.start], steps.numbers[spell.stop - 1]) if steps.is_by_step else None
    compared = [steps.processes[at] for at in others[:: max(len(others) // _COMPARED, 1)]]
    since = None if is_from_start else numbers
    growth = Growth.between(
        _own_work(compared, steps.name, since), _own_work(late[:_COMPARED], steps.name, since)
    )
    ranks = [process.rank for process in late]
    on_host = statistics.fmean(
        statistics.fmean(steps.steps[at][index].host_ns for index in spells)
        - steps.steps[at][others[0]].host_ns
        for at in spell
    )
    is_hosts = on_host > saved / count / 2
    lose, spend = ("loses", "spends") if len(late) == 1 else ("lose", "spend")
    reason = next(iter(total(process.host_waits_ns for process in late[:_COMPARED])), "core")
    doing = f"{spend} {growth.describe()}"
    if is_hosts:
        doing = f"{lose} {duration(on_host)} more to the host{wording.who_has_the_cores(reason, late[0])}"
    title = (
        f"The others wait {duration(saved / count)} a step for {wording.ranks_called(ranks)}, which {doing}."
    )
    if since:
        title += f" That began at step {since[0]}" + (
            f", and ended at step {since[1]}." if spell.stop < 0.95 * len(own) else "."
        )
    what, advice = _blamed(late, steps.processes, is_stage)
    rows = Selection(ranks=tuple(ranks), name=steps.name, steps=numbers)
    if is_hosts:
        advice = wording.on_cause(reason, late[0])
        claims = [Claim(structs.replace(rows, part=host_wait(reason)), saved, ranks[0])]
    else:
        if (growth.inputs or growth.calls) and not is_stage:
            advice = _REASONS["inputs"][1]
        elif not what:
            advice = growth.advice(late[0], advice)
        claims = growth.claims(saved, rows, ranks[0])
    return Candidate(
        kind="late_rank",
        title=title + what,
        advice=advice,
        steps=numbers,
        ranks=ranks,
        subject=reason if is_hosts else growth.subject,
        site=growth.site or None,
        step_name=steps.name,
        claims=claims,
        mirrors=_waits_of_the_others(saved, steps.name, numbers, steps.processes[others[0]].rank),
        stated_ns=saved,
    )


def _waits_of_the_others(
    time_ns: float, name: str, numbers: tuple[int, int] | None, rank: int
) -> list[Claim]:
    """Their devices either wait in a collective's kernel, or are idle while their hosts wait."""
    # A rank that is ahead waits in its next step.
    steps = numbers and (numbers[0], numbers[1] + 1)
    rows = (
        Selection(name=name, steps=steps, phases=("collective",), part=part)
        for part in (WAITING, DEVICE_IDLE)
    )
    return [Claim(own, time_ns, rank) for own in rows]


def _is_stage(late: list[Process], processes: list[Process]) -> bool:
    """All the replicas of a pipeline's stage are late, where one slow worker's are not."""
    ranks, world = {each.rank for each in late}, late[0].world_size
    if not late[0].trail.groups:
        return len(ranks) > 1 and len(processes) % len(ranks) == 0
    trail = late[0].trail
    reducing = {
        trail.groups[each.group].members
        for each in trail.calls
        if each.kind in ("all_reduce", "reduce_scatter")
    }
    replicas = [set(ranks_in(each)) for each in reducing if 1 < len(ranks_in(each)) < world]
    return not replicas or any(each <= ranks for each in replicas)


def _blamed(late: list[Process], processes: list[Process], is_stage: bool) -> tuple[str, str]:
    """What the late ranks have in common, and the advice."""
    if is_stage:
        return (
            f" {'It is' if len(late) == 1 else 'They are'} the heaviest stage of the pipeline.",
            "Move layers from that stage to the others. The first and last also run "
            "the embedding and the loss.",
        )
    hosts, all_hosts = Counter(each.host for each in late), Counter(each.host for each in processes)
    if all(count == all_hosts[host] > 1 for host, count in hosts.items()):
        return (
            f" They are all the ranks of {', '.join(list(hosts)[:3])}.",
            "Check that host's cores, disks, clocks and cooling, and take it out of "
            "the job if it stays slow.",
        )
    return "", "Share that work evenly between the ranks. If it is even, check that rank's host and device."


def _own_work(processes: list[Process], name: str, numbers: tuple[int, int] | None) -> Row:
    """Of these steps, or else of the usual ones."""
    rows = [
        row
        for process in (processes if numbers else ())
        for row in process.tables.ranges(name).rows
        if numbers and row.is_timed and row.phases_ns and numbers[0] <= row.last_number <= numbers[1]
    ]
    whole = merged(rows or [process.usual[name] for process in processes])
    ops = {op: time for op, time in whole.ops_ns.items() if not kernels.communicates(op)}
    return structs.replace(whole, phases_ns=whole.phases_ns | {"collective": 0}, ops_ns=ops)


def _imbalance(steps: Joined, ranks: Sequence[int], least: float) -> Candidate | None:
    gains, turns = {}, Counter[int]()
    reasons: dict[str, float] = defaultdict(float)
    for at, step in enumerate(steps.steps if len(ranks) > 1 else ()):
        samples = [step[index] for index in ranks]
        own = [each.own_ns - each.host_ns for each in samples]
        last = own.index(max(own))
        if (gain := own[last] - statistics.fmean(own)) > least:
            gains[at], late = gain, samples[last]
            turns[ranks[last]] += 1
            if late.gc_ns - statistics.fmean(each.gc_ns for each in samples) > gain / 2:
                reasons["gc"] += gain
            elif late.data_ns - statistics.fmean(each.data_ns for each in samples) > gain / 2:
                reasons["data"] += gain
            else:
                reasons[
                    "inputs"
                    if late.size > 1.05 * statistics.fmean(each.size for each in samples)
                    else "unknown"
                ] += gain
    if len(gains) < _LEAST_TURNS or len(turns) < 2:
        return None
    # One or two long steps are slow steps, and no pattern.
    most = sorted(gains.values())[-3]
    saved = _saved(steps, {at: min(gain, most) for at, gain in gains.items()})
    reason = max(reasons, key=reasons.__getitem__)
    share = saved / max(steps.processes[0].timed_ns(steps.name), 1)
    if share < (_LEAST_UNEXPLAINED_SHARE if reason == "unknown" else _LEAST_SHARE):
        return None
    why, advice = _REASONS[reason]
    # Only workers load ahead.
    if reason == "data" and not steps.processes[0].loader_workers:
        advice = wording.on_data(steps.processes[0])
    late_ranks = sorted(steps.processes[at].rank for at in turns)
    numbers = steps.numbers[min(gains)], steps.numbers[max(gains)]
    phases = (reason,) if reason in ("gc", "data") else (*COMPUTING, "other")
    rows = Selection(ranks=tuple(late_ranks), name=steps.name, steps=numbers, phases=phases)
    return Candidate(
        kind="imbalance",
        title=f"Ranks take turns at being late, which costs {duration(saved / steps.count)} a step, or "
        f"{share:.0%}. The late one mostly {why}.",
        advice=advice,
        steps=numbers,
        ranks=late_ranks,
        subject=reason,
        step_name=steps.name,
        claims=[Claim(rows, saved, late_ranks[0])],
        mirrors=_waits_of_the_others(saved, steps.name, numbers, late_ranks[0]),
        stated_ns=saved,
    )
