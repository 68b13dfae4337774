"""`late_rank`: in usual steps the others wait for one rank."""

import dataclasses
import statistics
from collections.abc import Iterator

from otelprof.findings import ranks
from otelprof.findings.steps import usual_of
from otelprof.findings.stretches import Growth, Stretch
from otelprof.findings.sums import duration
from otelprof.model.finding import Finding
from otelprof.model.stored import Process

# A mean over this many of the other ranks is as good as one over thousands.
_OTHERS = 64


def find(processes: list[Process]) -> Iterator[Finding]:
    # Format 1 mixed slow steps with usual ones, and one slow step can make a rank look late.
    if any(
        each.usual is None and any(each.slow.values())
        for process in processes
        for each in process.steps.values()
    ):
        return
    figures = [ranks.figures(process) for process in processes]
    if (late := ranks.waited_for(figures)) is None:
        return
    own = next(each for each in figures if each.rank == late)
    waited = (
        statistics.median(each.waiting_ns_per_step for each in figures if each is not own)
        - own.waiting_ns_per_step
    )
    others = [each for each in processes if each.rank != late][:_OTHERS]
    if not others:
        return
    growth = Growth.between(_own_work(others), _own_work([each for each in processes if each.rank == late]))
    yield Finding(
        kind="late_rank",
        title=f"The others wait {duration(waited)} a step for rank {late}, which spends {growth.describe()}.",
        advice=growth.advice(
            "Share that work evenly between the ranks. If it is even, check that rank's host and device."
        ),
        share=min(waited / (own.own_ns_per_step + own.waiting_ns_per_step or waited), 1),
        ranks=[late],
        subject=growth.subject,
    )


def _own_work(processes: list[Process]) -> Stretch:
    whole = Stretch.of_usual(usual_of(each) for process in processes for each in process.steps.values())
    return dataclasses.replace(
        whole, phases={key: time for key, time in whole.phases.items() if key != "collective"}
    )
