"""Processes whose steps are chosen, and not measured."""

import gzip
from collections import Counter

from otelprof.tables import encoding
from otelprof.tables.incidents import Incident
from otelprof.tables.process import Process, StepFacts
from otelprof.tables.rollup import Rollup
from otelprof.tables.rows import Line, RecordedStep, Row, grouped, without_pauses
from otelprof.tables.site import NO_SITE, Site
from otelprof.tables.step_tables import Tables

MS = 10**6
LOG = Site("/job/train.py", 9, "log")


def slow_step(number, lost_ms, cause):
    return Incident(
        "slow", "train", number, number, (lost_ms + 100) * MS, 100 * MS, cause=cause, explanation=cause
    )


def line(site, ms, phase="other", in_model=False):
    return Line(site, NO_SITE, "", phase, in_model, round(ms * MS))


def step(number, phases, name="train", **fields):
    """The step spends so many milliseconds in each phase."""
    phases_ns = {phase: round(ms * MS) for phase, ms in phases.items() if ms}
    return Row(
        number, name, number + 1, sum(without_pauses(phases_ns).values()), phases_ns=phases_ns, **fields
    )


def recorded(row, ops, **fields):
    pieces = [gzip.compress(encoding.ENCODER.encode_lines(ops))]
    return RecordedStep(
        row, pieces=pieces, **{"is_deep": True, "has_kernels": any(op.device_ns for op in ops)} | fields
    )


def of_rows(rows, recorded_steps=(), **fields):
    rows, rollup = list(rows), Rollup()
    rollup.add(rows)
    for each in recorded_steps:
        rollup.add_recorded(each)
    facts = {name: _facts(own) for name, own in grouped(rows, lambda row: row.name).items()}
    known = {
        **dict.fromkeys(("run_id", "service", "host", "torch_version"), "made-up"),
        "pid": 1,
        "last_number": rows[-1].number if rows else 0,
        "last_step_unix_ns": 10**12,
    }
    process = Process(steps=facts, overall=rollup.overall(), **known | fields)
    process.tables = Tables.of(rollup)
    return process


def _facts(rows):
    timed = [row for row in rows if row.is_timed]
    return StepFacts(
        times_ns=sorted(Counter(row.time_ns for row in timed).items()),
        steps=len(rows),
        longest_ns=max((row.time_ns for row in timed), default=0),
        first_number=timed[0].number if timed else None,
    )


def made_up(phases, incidents=(), steps=100, of_each_step=None, **fields):
    """Its usual steps each spend so many milliseconds in each phase. Slow ones spend the rest in `other`."""
    rows = [step(number, phases, **of_each_step or {}) for number in range(steps)]
    for incident in (each for each in incidents if each.kind == "slow"):
        row, excess = rows[incident.number], incident.duration_ns - incident.usual_ns
        row.outcome, row.excess_ns, row.time_ns = incident.cause, row.excess_ns + excess, row.time_ns + excess
        row.phases_ns["other"] = row.phases_ns.get("other", 0) + excess
    return of_rows(rows, incidents=list(incidents), **fields)
