"""What a run's processes say together. `otelprof summary --json` prints this as it is."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct, structs

from otelprof._native import CAUSE_ADVICE, format_duration
from otelprof.model.stored import Process
from otelprof.model.totals import DeviceMemory, Incident, Memory, OpTotal, StepTotals

_TOP = 20
# A rank is late if the others wait this much more of their time than it does.
_LATE_SHARE = 0.05

_ADVICE = {
    "died": "Read the end of its log, and its host's. Steps up to half a second before are counted here.",
    "stalled": "Its trace holds every thread's Python stack.",
    "error": "Its trace holds the traceback, and what ran before it.",
}


class Op(Struct):
    name: str
    calls_per_step: float
    self_ns_per_step: float
    gpu_ns_per_step: float


class Device(Struct):
    rank: int
    name: str
    # Of the time observed.
    busy_share: float | None
    memory: DeviceMemory | None


class Steps(Struct):
    name: str
    count: int
    # From the histogram, so within 10 %. Empty if only start-up has been seen.
    percentiles_ns: dict[str, int]
    mean_ns: int
    timeline: list[tuple[int, int]]
    phase_ns_per_step: dict[str, float]
    start_up_ns: int
    slow: dict[str, int]
    sampled: int
    ops: list[Op]
    kernels: list[Op]
    # Of the latest deep step, on the rank with the highest peak.
    memory: Memory | None


class RankedIncident(Incident, kw_only=True):
    rank: int
    # Other ranks on which the same step was slow because they waited.
    waiting_ranks: list[int]


class Rank(Struct):
    rank: int
    host: str
    pid: int
    steps: int
    own_ns_per_step: float
    waiting_ns_per_step: float


class Summary(Struct):
    run_id: str
    service: str
    torch_version: str
    finished: bool
    verdict: str
    advice: str
    late_rank: int | None
    steps: list[Steps]
    incidents: list[RankedIncident]
    ranks: list[Rank]
    devices: list[Device]
    work: dict[str, float]
    overhead_share: float
    exported_spans: int
    dropped: dict[str, int]


def analyse(processes: list[Process]) -> Summary:
    names = dict.fromkeys(name for process in processes for name in process.steps)
    steps = sorted((_steps(name, processes) for name in names), key=lambda each: -each.count * each.mean_ns)
    incidents = _incidents(processes)
    ranks = [_rank(process) for process in processes]
    always_late = _rank_waited_for(ranks)
    verdict, advice = _verdict(steps, incidents, always_late, len({rank.rank for rank in ranks}) > 1)
    if fault := next((process.fault for process in processes if process.fault), ""):
        verdict = f"Recording ended early, after an internal error ({fault}). Until then: {verdict}"
    late_once = next((incident.rank for incident in incidents if incident.waiting_ranks), None)
    wall = sum(sum(totals.phases_ns.values()) for process in processes for totals in process.steps.values())
    return Summary(
        run_id=processes[0].run_id,
        service=processes[0].service,
        torch_version=processes[0].torch_version,
        finished=all(process.finished for process in processes),
        verdict=verdict,
        advice=advice,
        late_rank=late_once if late_once is not None else always_late,
        steps=steps,
        incidents=incidents,
        ranks=ranks,
        devices=[device for process in processes for device in _devices(process)],
        work={unit: sum(p.work.get(unit, 0) for p in processes) for each in processes for unit in each.work},
        overhead_share=sum(process.overhead_ns for process in processes) / wall if wall else 0,
        exported_spans=sum(process.exported_spans for process in processes),
        dropped=_total({f"{what} ({why})": n for what, why, n in process.dropped} for process in processes),
    )


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Largest first, and without zeros."""
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict((+total).most_common())


def _steady_phases(totals: StepTotals) -> dict[str, int]:
    return {phase: time - totals.start_up_ns.get(phase, 0) for phase, time in totals.phases_ns.items()}


def _steps(name: str, processes: list[Process]) -> Steps:
    having = [process for process in processes if name in process.steps]
    totals = [process.steps[name] for process in having]
    buckets = [sum(counts) for counts in zip(*(each.buckets for each in totals), strict=True)]
    timed = sum(buckets)
    sampled = sum(sum(each.sampled.values()) for each in totals)
    longest = max((time for each in totals for _, time in each.timeline), default=0)
    memories = [each.memory for each in totals if each.memory]
    # Ranks take each step together. A server's workers take different ones.
    per_rank = _total({str(process.rank): process.steps[name].steps} for process in having)
    return Steps(
        name=name,
        count=max(per_rank.values()),
        percentiles_ns={
            label: min(_percentile(having[0].bucket_bounds_ns, buckets, share), longest)
            for label, share in (("p50", 0.5), ("p90", 0.9), ("p99", 0.99))
            if timed
        }
        | ({"max": longest} if timed else {}),
        mean_ns=sum(each.histogram_sum_ns for each in totals) // max(timed, 1),
        timeline=max((each.timeline for each in totals), key=len),
        phase_ns_per_step={
            phase: t / timed for phase, t in _total(map(_steady_phases, totals)).items() if timed
        },
        start_up_ns=max(sum(each.start_up_ns.values()) for each in totals),
        slow=_total(each.slow for each in totals),
        sampled=sampled,
        memory=max(memories, key=lambda memory: memory.peak_bytes, default=None),
        ops=_top([each.ops for each in totals], sampled),
        kernels=_top([each.kernels for each in totals], sampled),
    )


def _top(totals: list[dict[str, OpTotal]], steps: int) -> list[Op]:
    calls = _total({name: total.calls for name, total in each.items()} for each in totals)
    host = _total({name: total.self_ns for name, total in each.items()} for each in totals)
    gpu = _total({name: total.gpu_ns for name, total in each.items()} for each in totals)
    return [
        Op(
            name=name,
            calls_per_step=calls.get(name, 0) / steps,
            self_ns_per_step=host.get(name, 0) / steps,
            gpu_ns_per_step=gpu.get(name, 0) / steps,
        )
        for name in itertools.islice(_total([host, gpu]), _TOP)
    ]


def _devices(process: Process) -> Iterable[Device]:
    for name in sorted(process.devices.keys() | process.device_memory.keys()):
        time = process.devices.get(name)
        yield Device(
            rank=process.rank,
            name=name,
            busy_share=min(time.busy_ns / max(time.observed_ns, 1), 1) if time else None,
            memory=process.device_memory.get(name),
        )


def _percentile(bounds: list[int], counts: list[int], share: float) -> int:
    wanted = share * sum(counts)
    for lower, upper, count in zip([0, *bounds], bounds, counts, strict=False):
        if count >= wanted:
            return round(lower + (upper - lower) * wanted / count)
        wanted -= count
    return bounds[-1]


def _incidents(processes: list[Process]) -> list[RankedIncident]:
    """Worst first. A step that was slow on several ranks is reported for the rank that waited least."""
    aligned: dict[object, list[tuple[int, Incident]]] = defaultdict(list)
    for process in processes:
        for incident in process.incidents:
            together = process.world_size > 1 and incident.kind == "slow"
            aligned[(incident.step_name, incident.number) if together else id(incident)].append(
                (process.rank, incident)
            )
    merged: list[RankedIncident] = []
    for group in aligned.values():
        rank, incident = min(group, key=lambda each: each[1].collective_ns)
        waiting = [other for other, each in group if each.cause == "collective" != incident.cause]
        merged.append(RankedIncident(**structs.asdict(incident), rank=rank, waiting_ranks=waiting))
    severity = {"died": -1, "error": 0, "stalled": 1, "slow": 2}
    return sorted(merged, key=lambda each: (severity[each.kind], each.usual_ns - each.duration_ns))


def _rank(process: Process) -> Rank:
    totals = process.steps.values()
    timed = max(sum(sum(each.buckets) for each in totals), 1)
    waiting = sum(_steady_phases(each).get("collective", 0) for each in totals)
    return Rank(
        rank=process.rank,
        host=process.host,
        pid=process.pid,
        steps=sum(each.steps for each in totals),
        own_ns_per_step=max(sum(each.histogram_sum_ns for each in totals) - waiting, 0) / timed,
        waiting_ns_per_step=waiting / timed,
    )


def _rank_waited_for(ranks: list[Rank]) -> int | None:
    by_waiting = sorted((rank for rank in ranks if rank.steps > 1), key=lambda rank: rank.waiting_ns_per_step)
    if len(by_waiting) < 2:
        return None
    least, typical = by_waiting[0], by_waiting[len(by_waiting) // 2]
    step = typical.own_ns_per_step + typical.waiting_ns_per_step
    return (
        least.rank if typical.waiting_ns_per_step - least.waiting_ns_per_step > _LATE_SHARE * step else None
    )


def _verdict(
    steps: list[Steps], incidents: list[RankedIncident], late_rank: int | None, many_ranks: bool
) -> tuple[str, str]:
    if incidents:
        worst = incidents[0]
        if worst.kind == "died":
            who = f"Rank {worst.rank}" if many_ranks else "The process"
            advice = (
                "Give the job more memory, or find what grows."
                if worst.cause == "memory"
                else _ADVICE["died"]
            )
            return f"{who} {worst.explanation}.", advice
        which = "Step" if worst.step_name == "train" else f"{worst.step_name} step"
        outcome = {"slow": "was slow", "error": "failed", "stalled": "stalled"}[worst.kind]
        where = f" on rank {worst.rank}" if many_ranks else ""
        waiting = f" Rank {worst.rank} was late, and the others waited for it." if worst.waiting_ranks else ""
        # A newer release may have stored a cause that this one does not know.
        advice = _ADVICE.get(worst.kind) or CAUSE_ADVICE.get(worst.cause, "")
        return (
            f"{which} {worst.number} {outcome}{where}: {worst.explanation.rstrip('.')}.{waiting}",
            advice,
        )
    if late_rank is not None:
        return f"No slow steps, but the others wait for rank {late_rank}.", "Compare its phases with theirs."
    if not steps or not steps[0].phase_ns_per_step:
        return "No step has ended yet, after start-up.", ""
    phases = steps[0].phase_ns_per_step
    phase, time = next(iter(phases.items()))
    usual = format_duration(steps[0].percentiles_ns["p50"])
    share = time / sum(phases.values())
    verdict = f"No slow steps. A usual one takes {usual}, and {share:.0%} of the time is {phase}."
    return verdict, CAUSE_ADVICE["data"] if phase == "data" else ""
