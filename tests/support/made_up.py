"""Processes whose figures are chosen, and not measured."""

from otelprof.export.totals import StepTotals, UsualSteps
from otelprof.tables.incidents import Incident
from otelprof.tables.process import Process

MS = 10**6


def slow_step(number, lost_ms, cause):
    return Incident(
        "slow", "train", number, number, (lost_ms + 100) * MS, 100 * MS, cause=cause, explanation=cause
    )


def made_up(phases, incidents=(), lines=(), steps=100, **fields):
    """Its usual steps each spend so many milliseconds in each phase."""
    usual = {phase: steps * time * MS for phase, time in phases.items()}
    slow = [each for each in incidents if each.kind == "slow"]
    whole = usual | {"other": usual.get("other", 0) + sum(each.duration_ns - each.usual_ns for each in slow)}
    time = sum(usual.values()) // steps
    totals = StepTotals(
        steps,
        [steps],
        sum(whole.values()),
        whole,
        {},
        {each.cause: sum(other.cause == each.cause for other in slow) for each in slow},
        {},
        {},
        {},
        {},
        None,
        [(0, time)],
        [(time, steps)],
        UsualSteps(steps, usual, {}, [], 0, {}, {}, 0, 0, {}, list(lines)),
    )
    known = {
        **{key: {} for key in ("devices", "device_memory", "out_of_memory", "work")},
        **dict.fromkeys(
            ("last_activity_unix_ns", "compilations", "stalls", "overhead_ns", "exported_spans"), 0
        ),
        **dict.fromkeys(("run_id", "service", "host", "torch_version"), "made-up"),
        "rank": 0,
        "world_size": 1,
        "pid": 1,
        "start_unix_ns": 0,
        "finished": True,
        "bucket_bounds_ns": [],
        "dropped": [],
        "pause": "",
        "stalled": False,
        "last_number": steps - 1,
        "last_step_unix_ns": 10**12,
    }
    return Process(steps={"train": totals}, incidents=list(incidents), **known | fields)
