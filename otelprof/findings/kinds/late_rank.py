"""`late_rank`: in usual steps the others wait for one rank."""

import statistics
from collections.abc import Iterator

from otelprof.findings import ranks
from otelprof.findings.growth import Growth
from otelprof.findings.steps import usual_of
from otelprof.findings.sums import duration
from otelprof.model.finding import Found
from otelprof.model.rows import Row, summed
from otelprof.model.run import Process, Run

# A mean over this many of the other ranks is as good as one over thousands.
_OTHERS = 64


def find(run: Run) -> Iterator[Found]:
    # Format 1 mixed slow steps with usual ones, and one slow step can make a rank look late.
    if any(
        each.usual is None and any(each.slow.values()) for one in run.processes for each in one.steps.values()
    ):
        return
    figures = [ranks.figures(process) for process in run.processes]
    late = ranks.waited_for(figures)
    if late is None or not (others := [each for each in run.processes if each.rank != late][:_OTHERS]):
        return
    own = next(each for each in figures if each.rank == late)
    waited = (
        statistics.median(each.waiting_ns_per_step for each in figures if each is not own)
        - own.waiting_ns_per_step
    )
    growth = Growth.between(_own_work(others), _own_work(run.by_rank[late]))
    yield Found(
        kind="late_rank",
        title=f"The others wait {duration(waited)} a step for rank {late}, which spends {growth.describe()}.",
        advice=growth.advice(
            "Share that work evenly between the ranks. If it is even, check that rank's host and device."
        ),
        share=min(waited * own.steps / run.time_ns, 1),
        ranks=[late],
        subject=growth.subject,
        site=growth.site or None,
        place=growth.phase,
        count=own.steps,
    )


def _own_work(processes: list[Process]) -> Row:
    usual = (usual_of(each) for process in processes for each in process.steps.values())
    return summed(
        [
            Row(
                0,
                "",
                0,
                1,
                phases_ns={**each.phases_ns, "collective": 0},
                lines=each.lines,
                steps=each.steps,
                last=0,
                ops_ns={name: op.self_ns + op.gpu_ns for name, op in each.ops.items()},
                counts={"ops": each.sampled},
            )
            for each in usual
        ]
    )
