"""The tables of a usual step's time: by line, and by op against its floor."""

import heapq
from collections import defaultdict
from collections.abc import Callable

from otelprof.findings.calls import Call, grouped
from otelprof.findings.work import Work
from otelprof.model.costs import Costs, LineCost, OpFloor
from otelprof.model.rows import total
from otelprof.model.site import shown

_TOP = 20
_LEAST_LAUNCH_NS = 4000


def costs(work: Work) -> Costs:
    is_host_bound = not work.is_on_device or work.gain(0, work.launch_ns) > work.work_ns

    def time(call: Call) -> float:
        return call.work + call.launch * is_host_bound

    lines = (
        _line(own, time)
        for line, own in grouped(work.calls, lambda call: call.line or call.module).items()
        if line
    )
    costed = [call for call in work.calls if call.bytes and call.work + call.launch]
    alike = grouped(costed, lambda call: (call.row.op, call.row.shapes, call.row.dtypes))
    has_floors = work.knows_rates or work.has_kernels
    floors = [_floor(work, own, time) for own in alike.values() if has_floors]
    least = sum(min(work.floor_of(call), call.work) for call in costed)
    launches = min(work.gain(0, work.launch_ns), max(work.step_ns - work.work_ns, 0))
    parts = {
        "floor": least,
        "above_floor": sum(call.work for call in costed) - least,
        "other_ops": sum(call.work for call in work.calls if not call.bytes),
        "launches": launches,
        "outside_ops": max(work.step_ns - work.work_ns - launches, 0),
    }
    return Costs(
        steps=len(work.steps),
        timed_by="kernels" if work.has_kernels else "shapes" if work.is_on_device else "host",
        lines=heapq.nlargest(_TOP, lines, key=lambda each: each.forward_ns + each.backward_ns),
        floors=heapq.nlargest(_TOP, floors, key=lambda each: each.time_ns - each.floor_ns),
        parts_ns=parts if floors else {},
        callers=_callers(work),
    )


def _line(calls: list[Call], time: Callable[[Call], float]) -> LineCost:
    forward = [each for each in calls if not each.is_backward]
    modules = total({each.module: time(each)} for each in calls)
    ops = total({each.row.caller: time(each)} for each in forward)
    row = max(calls, key=time).row
    return LineCost(
        row.site,
        row.library_site,
        next(iter(modules), ""),
        next(iter(ops), ""),
        sum(map(time, forward)),
        sum(time(each) for each in calls if each.is_backward),
    )


def _floor(work: Work, calls: list[Call], time: Callable[[Call], float]) -> OpFloor:
    top, spent = max(calls, key=time), sum(map(time, calls))
    limits = {
        "compute": sum(map(work.compute_ns, calls)),
        "memory": sum(map(work.memory_ns, calls)),
        # Most are called by another op, which has the time of the call from Python.
        "launches": sum(max(time(each) - each.work, _LEAST_LAUNCH_NS * each.calls) for each in calls),
    }
    return OpFloor(
        top.row.op,
        top.row.shapes,
        top.row.dtypes,
        top.row.called_by,
        top.line,
        sum(each.calls for each in calls),
        spent,
        min(sum(map(work.floor_of, calls)), spent),
        max(limits, key=limits.__getitem__),
    )


def _callers(work: Work) -> dict[str, str]:
    ops = work.usual.ops
    wanted = set(heapq.nlargest(_TOP, ops, key=lambda name: ops[name].self_ns + ops[name].gpu_ns))
    times: dict[str, dict[tuple[str, str], int]] = defaultdict(lambda: defaultdict(int))
    for row in (row for row in work.steps[-1] if row.op in wanted):
        caller = "" if row.called_by == row.op else row.called_by
        times[row.op][caller, row.line] += row.host_ns + row.device_ns
    costliest = {op: max(own, key=own.__getitem__) for op, own in times.items()}
    return {op: " at ".join(filter(None, (caller, shown(site)))) for op, (caller, site) in costliest.items()}
