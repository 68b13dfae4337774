"""Makes one summary from what each of a run's processes has stored."""

from collections import defaultdict
from collections.abc import Iterable

from otelprof.analysis.claims.candidate import Finding
from otelprof.analysis.detectors import incidents, memory, restarts, transfers
from otelprof.analysis.detectors.incidents import RankedIncident, waited_for
from otelprof.analysis.summary import findings, outside_steps, own_cost, ranks, steps
from otelprof.analysis.summary.schema import Device, Rank, Steps, Summary
from otelprof.analysis.summary.verdict import is_worth_a_verdict, without_findings
from otelprof.analysis.wording import format_bytes
from otelprof.tables.memory import Peak
from otelprof.tables.process import CompiledFrame, Process
from otelprof.tables.rows import per_step, total
from otelprof.tables.run import Run

_PARTS = ("start_up", "steps", "between_steps", "eval", "checkpoint", "idle", "after_last_step")
_LOSSES = ("failure", "restart", "repeated_steps")


def analyse(run: Run) -> Summary:
    processes, is_file = run.processes, not run.first.torch_version
    names = dict.fromkeys(name for process in processes for name in process.steps)
    by_name = sorted(
        (steps.figures(name, [each for each in processes if name in each.steps]) for name in names),
        key=lambda each: (each.name == "window", -each.count * each.mean_ns),
    )
    worst_steps, by_rank = incidents.of_run(run), [ranks.figures(process) for process in processes]
    found = [candidate.published() for candidate in findings.of_run(run)]
    peaks, missing = memory.of_run(run), ranks.missing(run)
    text, advice = _verdict(run, found, by_name, peaks)
    if fault := next((process.fault for process in processes if process.fault), ""):
        text = f"Recording ended early, after an internal error ({fault}). Until then: {text}"
    if missing:
        text += f" This covers only {run.world_size - len(missing):,} of {run.world_size:,} ranks."
    attempt, (wall, rates) = max(process.attempt for process in processes), _wall_time_and_rates(run)
    lost = restarts.lost_in(run)
    # A trace file's steps are called `train` whatever they do.
    trains = "train" in names and not is_file
    trains |= any({"backward", "optimizer"} & each.phase_ns_per_step.keys() for each in by_name)
    return Summary(
        run_id=run.first.run_id,
        scheduler_id=run.first.scheduler_id,
        attempt=attempt,
        service=run.first.service,
        torch_version=run.first.torch_version,
        finished=all(process.finished for process in processes if process.attempt == attempt),
        verdict=text,
        advice=advice,
        findings=found,
        late_rank=_late_rank(found, by_rank, worst_steps),
        steps=by_name,
        incidents=worst_steps,
        ranks=by_rank,
        devices=[device for process in processes for device in _devices(process)],
        work={unit: 0.0 for each in processes for unit in each.work} | total(each.work for each in processes),
        overhead_share=own_cost.overhead_share(processes),
        own_cpu_ns=own_cost.cpu_time(processes),
        exported_spans=sum(process.exported_spans for process in processes),
        dropped=total({f"{what} ({why})": n for what, why, n in process.dropped} for process in processes),
        run_ns=wall,
        run_lines=outside_steps.lines(run),
        request_ns=outside_steps.request_percentiles(run),
        training_share=wall["steps"] / sum(wall.values()) if trains and any(wall.values()) else None,
        work_per_second=rates,
        host_wait_shares=per_step(
            (each.host_waits_ns for each in processes), sum(each.time_ns for each in processes)
        ),
        world_size=run.world_size,
        missing_ranks=missing,
        failed_allocations=total(each.out_of_memory for each in processes),
        collectives=transfers.figures(run),
        goodput=max(wall["steps"] - lost.repeated_steps, 0) / sum(wall.values())
        if trains and any(wall.values())
        else None,
        lost_ns={part: round(getattr(lost, part)) for part in _LOSSES if len(run.attempts) > 1},
        compiled_frames=_compiled_frames(run),
        peaks=peaks,
        source=run.first.source,
    )


def _verdict(run: Run, found: list[Finding], by_name: list[Steps], peaks: list[Peak]) -> tuple[str, str]:
    """With its advice."""
    source, is_file = run.first.source, not run.first.torch_version
    if source == "dump" and not found:
        return "No collective in these dumps is unfinished, and the ranks agree on all of them.", ""
    if source == "snapshot" and not found:
        return _on_snapshot(peaks), ""
    worthy = next(filter(is_worth_a_verdict, found), None)
    text, advice = (worthy.title, worthy.advice) if worthy else without_findings(by_name, is_file)
    if is_file and not advice and not any(process.devices for process in run.processes):
        advice = "The trace has no GPU work. If the job has some, record it with ProfilerActivity.CUDA."
    return text, advice


def _compiled_frames(run: Run) -> list[CompiledFrame]:
    """Of the process that has compiled most."""
    every = (process.compiled_frames for process in run.processes)
    return max(every, key=lambda frames: sum(frame.compiles for frame in frames))


def _on_snapshot(peaks: list[Peak]) -> str:
    if not peaks:
        return "The snapshot holds no tensors."
    peak = peaks[0]
    largest = next((each for each in peak.holders if each.site), None)
    most = (
        f"The largest line holds {memory.described(largest)}."
        if largest
        else "To see the lines, call torch.cuda.memory._record_memory_history() first."
    )
    return f"Tensors peaked at {format_bytes(peak.bytes)} on {peak.device}. {most}"


def _late_rank(findings: list[Finding], by_rank: list[Rank], incidents: list[RankedIncident]) -> int | None:
    """The one with most work of those that are always late, or else the one that held up the worst step."""
    late = {rank for each in findings if each.kind == "late_rank" for rank in each.ranks}
    if late:
        return max(
            (each for each in by_rank if each.rank in late), key=lambda each: each.own_ns_per_step
        ).rank
    takes_turns = any(each.kind == "imbalance" for each in findings)
    holding_up = [*(each for each in incidents if each.waiting_ranks), *waited_for(incidents).values()]
    return holding_up[0].rank if holding_up and not takes_turns else None


def _wall_time_and_rates(run: Run) -> tuple[dict[str, int], dict[str, float]]:
    """A process's mean time in each part of the run, and the work that all do in a second of their steps."""
    rates: dict[str, float] = defaultdict(float)
    working = sum(each.parts_ns.get("steps", 0) for each in run.attempts)
    for attempt in run.attempts:
        sessions = defaultdict(list)
        for process in (each for each in attempt.processes if each.run_ns):
            sessions[process.rank, process.host, process.pid].append(process)
        # Attempts follow each other, so each counts by its part of the time.
        weight = attempt.parts_ns.get("steps", 0) / working if working else 1
        for own in sessions.values():
            seconds = sum(map(_steady_ns, own)) / 1e9
            for unit, amount in (each for process in own for each in process.timed_work.items() if seconds):
                rates[unit] += weight * amount / seconds
    sums = total(each.parts_ns for each in run.attempts)
    parts = {part: int(sums.get(part, 0)) for part in _PARTS if any(each.run_ns for each in run.processes)}
    gaps = {"between_attempts": sum(each.gap_ns for each in run.attempts)} if len(run.attempts) > 1 else {}
    return parts | gaps, dict(rates)


def _steady_ns(process: Process) -> float:
    """The time in and between steps, without what the first ones took to warm up."""
    warming = sum(row.excess_ns for row in process.overall if row.outcome == "warm_up")
    # The steps of several threads may overlap, and then add up to more than the clock's time.
    in_rows = sum(row.time_ns for row in process.working_rows)
    return process.run_ns["steps"] * (1 - warming / max(in_rows, 1)) + process.run_ns["between_steps"]


def _devices(process: Process) -> Iterable[Device]:
    for name in sorted(process.devices.keys() | process.device_memory.keys()):
        time = process.devices.get(name)
        busy = min(time.busy_ns / max(time.observed_ns, 1), 1) if time else None
        yield Device(
            process.rank, name, busy, process.device_memory.get(name), time.breakdown if time else None
        )
