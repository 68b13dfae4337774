"""The figures for the steps of one name."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec import structs

from otelprof.findings import peaks
from otelprof.findings.sums import per_step, without_pauses
from otelprof.model.costs import Costs
from otelprof.model.rows import Line, total
from otelprof.model.run import Process
from otelprof.model.site import function_of, shown, told_apart
from otelprof.model.summary import Function, Kind, Module, Op, Range, Steps
from otelprof.model.totals import (
    KindTotal,
    ModuleTotal,
    OpTotal,
    StepTotals,
    TokenTimes,
    UsualSteps,
)

_Total = TypeVar("_Total")

_TOP = 20
_MAX_EXACT_TIMES = 50_000
_TOP_MODULES = 200
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def usual_of(totals: StepTotals) -> UsualSteps:
    """Format 1 did not tell usual steps from the others, so all of its steps stand in for them."""
    if totals.usual is not None and totals.usual.steps:
        return totals.usual
    phases = {phase: time - totals.start_up_ns.get(phase, 0) for phase, time in totals.phases_ns.items()}
    # Where start-up is all there is, its ops are worth showing.
    sampled = sum(totals.sampled.values())
    return UsualSteps(sum(totals.buckets), phases, {}, [], sampled, totals.ops, totals.kernels, 0, 0, {})


def usual_step_ns(usual: UsualSteps) -> float:
    return sum(without_pauses(usual.phases_ns).values()) / max(usual.steps, 1)


def device_idle(usual: list[UsualSteps]) -> dict[str, float] | None:
    """In a step, by the host's phase. `None` unless most of the steps are known to follow that device."""
    # A summary that names no device is from before the count, and has whole phases as idle.
    paced = sum(each.paced_by_device if each.timed_device else each.timed_on_device for each in usual)
    if 2 * paced <= sum(each.steps for each in usual):
        return None
    return per_step((each.host_bound_ns for each in usual), paced)


def figures(name: str, processes: list[Process]) -> Steps:
    """All of `processes` have steps of this name."""
    totals = [process.steps[name] for process in processes]
    usual = [usual_of(each) for each in totals]
    usual = [each for each in usual if each.steps] or usual
    steps, sampled, deep = (sum(getattr(each, key) for each in usual) for key in ("steps", "sampled", "deep"))
    phases = per_step((each.phases_ns for each in usual), steps)
    with_kernels, deep_with_kernels, timed = (
        sum(getattr(each, key) for each in usual)
        for key in ("with_kernels", "deep_with_kernels", "timed_on_device")
    )
    on_device = per_step((each.gpu_phases_ns for each in usual), timed)
    idle = device_idle(usual)
    seconds = sum(without_pauses(phases).values()) / 1e9
    # The few deep steps do not stand for a cycle of steps that do different work.
    are_alike = all(sum(kind.steps > 1 and not kind.evaluates for kind in each.kinds) < 2 for each in usual)
    flops = sum(each.flops for each in usual) / deep / seconds if deep and seconds and are_alike else 0
    peak = processes[0].peak_flops or peaks.peak_flops(processes[0].device_name)
    # Ranks take each step together. A server's workers take different ones.
    per_rank = total({str(process.rank): process.steps[name].steps} for process in processes)
    return Steps(
        name=name,
        count=max(per_rank.values(), default=0),
        percentiles_ns=_percentiles(totals, processes[0].bucket_bounds_ns),
        mean_ns=sum(each.histogram_sum_ns for each in totals)
        // max(sum(sum(each.buckets) for each in totals), 1),
        time_to_first_token_ns=_token_percentiles(each.first_token for each in totals),
        time_per_output_token_ns=_token_percentiles(each.per_output_token for each in totals),
        timeline=_timeline(name, processes),
        phase_ns_per_step=phases,
        timed_devices=sorted({each.timed_device for each in usual} - {""}),
        gpu_phase_ns_per_step=on_device,
        gpu_idle_ns_per_step=idle or {},
        host_bound_share=None if idle is None else min(sum(idle.values()) / max(seconds * 1e9, 1), 1),
        start_up_ns=max(int(sum(without_pauses(each.start_up_ns).values())) for each in totals),
        slow=total(each.slow for each in totals),
        sampled=sampled,
        memory=max(
            (each.memory for each in totals if each.memory),
            key=lambda memory: memory.peak_bytes,
            default=None,
        ),
        ops=_top((each.ops for each in usual), sampled, with_kernels),
        kernels=_top((each.kernels for each in usual), with_kernels or sampled),
        ranges=[
            Range(op.name, op.calls_per_step, op.self_ns_per_step)
            for op in _top((each.ranges for each in usual), steps)
        ],
        functions=with_short_names(functions((line for each in usual for line in each.lines), steps)[:_TOP]),
        modules=_modules((each.modules for each in usual), deep, deep_with_kernels),
        kinds=_kinds(max(usual, key=lambda each: each.steps)),
        flops_per_second=flops or None,
        hfu=flops / peak if flops and peak else None,
        costs=_costs([each.costs[name] for each in processes if name in each.costs]),
        padding_share=padding_share(usual),
    )


def padding_share(usual: list[UsualSteps]) -> float | None:
    positions = sum(each.padding.positions for each in usual)
    return 1 - sum(each.padding.tokens for each in usual) / positions if positions else None


def _costs(found: list[Costs]) -> Costs | None:
    if not found:
        return None
    costs = max(found, key=lambda each: sum(line.forward_ns + line.backward_ns for line in each.lines))
    lines = [
        structs.replace(each, site=shown(each.site), library_site=shown(each.library_site))
        for each in costs.lines
    ]
    floors = [structs.replace(each, site=shown(each.site)) for each in costs.floors]
    return structs.replace(costs, lines=lines, floors=floors)


def _timeline(name: str, processes: list[Process]) -> list[tuple[int, int]]:
    """Each attempt's follows that of the one before."""
    by_length = sorted(processes, key=lambda each: (len(each.steps[name].timeline), -each.rank))
    longest = {each.attempt: each.steps[name].timeline for each in by_length}
    return [point for attempt in sorted(longest) for point in longest[attempt]]


def _percentiles(totals: list[StepTotals], bounds: list[int]) -> dict[str, int]:
    longest = max((time for each in totals for _, time in each.timeline), default=None)
    if longest is None:
        return {}
    if all(each.times_ns or not each.timeline for each in totals):
        found = _of_times(_merged([each.times_ns for each in totals if each.times_ns]))
    else:
        buckets = [sum(counts) for counts in zip(*(each.buckets for each in totals), strict=False)]
        found = [_of_histogram(bounds, buckets, share) for share in _PERCENTILES.values()]
    return {
        **{label: min(time, longest) for label, time in zip(_PERCENTILES, found, strict=True)},
        "max": longest,
    }


def _token_percentiles(totals: Iterable[TokenTimes | None]) -> dict[str, int]:
    tables = [each.times_ns for each in totals if each]
    return dict(zip(_PERCENTILES, _of_times(_merged(tables)), strict=True)) if tables else {}


def _merged(tables: list[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    """In order of time. Where there are very many, times within a thousandth are counted as one."""
    is_large = sum(map(len, tables)) > _MAX_EXACT_TIMES
    unit = max(min(table[len(table) // 4][0] for table in tables) // 1000, 1) if is_large else 1
    counts: dict[int, int] = defaultdict(int)
    for table in tables:
        for time, count in table:
            counts[time - time % unit] += count
    return sorted(counts.items())


def _of_times(times: list[tuple[int, int]]) -> list[int]:
    """Between two steps it interpolates, as numpy does."""
    reached = list(itertools.accumulate(count for _, count in times))

    def percentile(share: float) -> int:
        place, fraction = divmod(share * (reached[-1] - 1), 1)
        below, above = (
            times[min(bisect.bisect_right(reached, at), len(times) - 1)][0] for at in (place, place + 1)
        )
        return round(below + fraction * (above - below))

    return [percentile(share) for share in _PERCENTILES.values()]


def _of_histogram(bounds: list[int], counts: list[int], share: float) -> int:
    """Within 10 %. Format 1 kept nothing finer."""
    wanted = share * sum(counts)
    for lower, upper, count in zip([0, *bounds], bounds, counts, strict=False):
        if count >= wanted and count:
            return round(lower + (upper - lower) * wanted / count)
        wanted -= count
    return bounds[-1]


def _by_name(tables: Iterable[Mapping[str, _Total]]) -> dict[str, list[_Total]]:
    grouped = defaultdict(list)
    for table in tables:
        for name, each in table.items():
            grouped[name].append(each)
    return grouped


def _top(tables: Iterable[Mapping[str, OpTotal]], steps: int, with_kernels: int = 0) -> list[Op]:
    ops = [
        Op(
            name,
            sum(each.calls for each in group) / steps,
            sum(each.self_ns for each in group) / steps,
            sum(each.gpu_ns for each in group) / (with_kernels or steps),
        )
        for name, group in _by_name(tables if steps else ()).items()
    ]
    costly = (op for op in ops if op.self_ns_per_step or op.gpu_ns_per_step)
    return heapq.nlargest(_TOP, costly, key=lambda op: op.self_ns_per_step + op.gpu_ns_per_step)


def functions(lines: Iterable[Line], steps: int) -> list[Function]:
    """Costliest first."""
    sites: dict[tuple[str, str], int] = defaultdict(int)
    for line in lines:
        sites[line.site, line.thread] += line.time_ns
    found: dict[tuple[str, str], Function] = {}
    for (site, thread), time in sorted(sites.items(), key=lambda each: -each[1]):
        name = function_of(site)
        found.setdefault((name, thread), Function(name, site, thread, 0)).ns_per_step += time / max(steps, 1)
    return sorted(found.values(), key=lambda each: -each.ns_per_step)


def with_short_names(found: list[Function]) -> list[Function]:
    short = told_apart([each.site for each in found])
    return [
        Function(function_of(short[each.site]), short[each.site], each.thread, each.ns_per_step)
        for each in found
    ]


def _modules(tables: Iterable[Mapping[str, ModuleTotal]], steps: int, with_kernels: int) -> list[Module]:
    modules = [
        Module(
            name=name,
            class_name=group[0].class_name,
            forward_ns_per_step=sum(each.forward_ns for each in group) / steps,
            backward_ns_per_step=sum(each.backward_ns for each in group) / steps,
            self_ns_per_step=max(sum(each.self_ns for each in group), 0) / steps,
            gpu_ns_per_step=sum(each.gpu_ns for each in group) / (with_kernels or steps),
            activation_bytes=max(sum(each.activation_bytes for each in group), 0) // steps,
        )
        for name, group in _by_name(tables if steps else ()).items()
    ]
    return heapq.nlargest(
        _TOP_MODULES,
        modules,
        key=lambda each: max(each.forward_ns_per_step + each.backward_ns_per_step, each.gpu_ns_per_step),
    )


def _kinds(usual: UsualSteps) -> list[Kind]:
    """Commonest first. A kind that came only once is no part of a cycle."""
    kinds = sorted((kind for kind in usual.kinds if kind.steps > 1), key=lambda kind: -kind.steps)
    if len(kinds) < 2:
        return []
    return [
        Kind(
            description=_describe(kind),
            count=kind.steps,
            period=kind.period
            if kind.period > 1 and 2 * (kind.repeats + 2) > kind.steps > 2 and kind.repeats
            else None,
            phase_ns_per_step=per_step([kind.phases_ns], kind.steps),
        )
        for kind in kinds
    ]


def _describe(kind: KindTotal) -> str:
    if kind.inference:
        return kind.inference
    parts = [
        f"{count:,} {one if count == 1 else several}"
        for count, one, several in (
            (kind.optimizers, "optimizer", "optimizers"),
            (kind.backward_passes, "backward pass", "backward passes"),
            (kind.no_grad_passes, "pass without gradients", "passes without gradients"),
        )
        if count
    ]
    return ", ".join(parts + ["evaluation"] * kind.evaluates) or "no backward pass"
