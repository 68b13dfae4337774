"""What a run's history says of one step, on each rank."""

from collections.abc import Iterator

from msgspec import Struct

from otelprof.analysis.summary.schema import Function
from otelprof.analysis.summary.steps import functions, per_line
from otelprof.tables.process import Process
from otelprof.tables.run import NoRun, Run


class StepOnRank(Struct, kw_only=True):
    rank: int
    name: str
    # Both are the step's own number while its row is kept. Later the figures are means over these steps.
    steps: tuple[int, int]
    end_unix_ns: int
    time_ns: float
    phases_ns: dict[str, float]
    waits_ns: dict[str, float]
    resident_bytes: int
    functions: list[Function]
    outcome: str
    explanation: str
    trace_id: str | None


def on_each_rank(run: Run, number: int) -> list[StepOnRank]:
    if not (found := [each for process in run.processes for each in _in_process(process, number)]):
        raise NoRun(f"the run's history has no step {number}")
    return sorted(found, key=lambda each: (each.name, each.rank, each.end_unix_ns))


def _in_process(process: Process, number: int) -> Iterator[StepOnRank]:
    incidents = {each.step_name: each for each in process.incidents if each.number == number}
    for row in process.tables.steps():
        if row.number <= number <= row.last_number and row.end_unix_ns:
            incident = incidents.get(row.name)
            yield StepOnRank(
                rank=process.rank,
                name=row.name,
                steps=(row.number, row.last_number),
                end_unix_ns=row.end_unix_ns,
                time_ns=row.time_ns / (row.steps or 1),
                phases_ns=row.means(row.phases_ns),
                waits_ns=row.means(row.waits_ns),
                resident_bytes=row.resident_bytes,
                functions=functions(per_line(row.lines, row.steps)),
                outcome=row.outcome,
                explanation=incident.explanation if incident else "",
                trace_id=(incident and incident.trace_id) or None,
            )
