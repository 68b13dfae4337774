"""Makes one summary from what each of a run's processes has stored."""

from collections import defaultdict
from collections.abc import Iterable

from otelprof.findings import ranking, ranks, run, steps
from otelprof.findings.sums import per_step, time_after_start_up, total
from otelprof.findings.verdict import without_findings
from otelprof.model.stored import Process
from otelprof.model.summary import Device, Summary


def analyse(processes: list[Process], is_whole_run: bool = True) -> Summary:
    having = defaultdict(list)
    for process in processes:
        for name in process.steps:
            having[name].append(process)
    by_name = sorted(
        (steps.figures(*each) for each in having.items()),
        key=lambda each: (each.name == "window", -each.count * each.mean_ns),
    )
    incidents = ranks.incidents(processes)
    by_rank = [ranks.figures(process) for process in processes]
    always_late = ranks.waited_for(by_rank)
    world_size = max(process.world_size for process in processes)
    missing = ranks.missing(processes, world_size) if is_whole_run else []
    findings = ranking.of_run(processes)
    text, advice = (
        (findings[0].title, findings[0].advice)
        if findings
        else without_findings(by_name, not processes[0].torch_version)
    )
    # Only a trace file does not say which torch wrote it.
    if not advice and not any(each.torch_version or each.devices for each in processes):
        advice = "The trace has no GPU work. If the job has some, record it with ProfilerActivity.CUDA."
    if fault := next((process.fault for process in processes if process.fault), ""):
        text = f"Recording ended early, after an internal error ({fault}). Until then: {text}"
    if missing:
        text += f" This covers only {world_size - len(missing):,} of {world_size:,} ranks."
    late_once = next((incident.rank for incident in incidents if incident.waiting_ranks), None)
    in_steps = sum(
        sum(totals.phases_ns.values()) for process in processes for totals in process.steps.values()
    )
    attempt = max(process.attempt for process in processes)
    wall = run.wall_time(processes)
    # A trace file's steps are called `train` whatever they do.
    trains = any({"backward", "optimizer"} & each.phase_ns_per_step.keys() for each in by_name) or (
        "train" in having and bool(processes[0].torch_version)
    )
    return Summary(
        run_id=processes[0].run_id,
        scheduler_id=processes[0].scheduler_id,
        attempt=attempt,
        service=processes[0].service,
        torch_version=processes[0].torch_version,
        finished=all(process.finished for process in processes if process.attempt == attempt),
        verdict=text,
        advice=advice,
        findings=findings,
        late_rank=late_once if late_once is not None else always_late,
        steps=by_name,
        incidents=incidents,
        ranks=by_rank,
        devices=[device for process in processes for device in _devices(process)],
        work={unit: 0.0 for process in processes for unit in process.work}
        | total(each.work for each in processes),
        overhead_share=sum(process.overhead_ns for process in processes) / in_steps if in_steps else 0,
        exported_spans=sum(process.exported_spans for process in processes),
        dropped=total({f"{what} ({why})": n for what, why, n in process.dropped} for process in processes),
        run_ns=wall,
        training_share=wall["steps"] / sum(wall.values()) if trains and any(wall.values()) else None,
        work_per_second=run.work_per_second(processes),
        host_wait_shares=per_step(
            (each.host_waits_ns for each in processes), sum(map(time_after_start_up, processes))
        ),
        world_size=world_size,
        missing_ranks=missing,
        failed_allocations=total(each.out_of_memory for each in processes),
    )


def _devices(process: Process) -> Iterable[Device]:
    for name in sorted(process.devices.keys() | process.device_memory.keys()):
        time = process.devices.get(name)
        yield Device(
            rank=process.rank,
            name=name,
            busy_share=min(time.busy_ns / max(time.observed_ns, 1), 1) if time else None,
            memory=process.device_memory.get(name),
            breakdown=time.breakdown if time else None,
        )
