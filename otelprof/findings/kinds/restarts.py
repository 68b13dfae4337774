"""`restarts`: the time lost to failures, to starting again, and to steps that were taken twice."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from otelprof.findings.sums import duration
from otelprof.model.attempts import Attempt
from otelprof.model.finding import Found
from otelprof.model.run import Process, Run


class Lost(NamedTuple):
    # From the last step that ended until the process had gone, and from then until its next steps.
    failure: float
    restart: float
    repeated_steps: float
    repeats: int
    # The first and the last that were repeated.
    steps: tuple[int, int] | None


def _trainer(attempt: Attempt) -> Process | None:
    having = [each for each in attempt.processes if "train" in each.steps and each.steps["train"].timeline]
    return max(having, key=lambda each: each.steps["train"].phases_ns.get("checkpoint", 0), default=None)


def _repeated(earlier: Attempt, later: Attempt) -> tuple[int, int, float]:
    """The first step that the later attempt took again, how many it did, and the time of each."""
    if (before := _trainer(earlier)) is None:
        return 0, 0, 0
    totals, after = before.steps["train"], _trainer(later)
    # A process's first step is its start-up, and is in no timeline.
    first = totals.timeline[0][0] - 1
    end, resumed = (
        first + 1 + sum(totals.buckets),
        after.steps["train"].timeline[0][0] - 1 if after else first,
    )
    if resumed <= first:
        # Its steps are not numbered on, so it is taken to resume from the last checkpoint.
        saved = (row.last_number for row in before.tables.coarse("train") if "checkpoint" in row.counts)
        resumed = max(saved, default=first)
    return resumed, max(end - resumed, 0), totals.histogram_sum_ns / max(sum(totals.buckets), 1)


@functools.lru_cache(maxsize=1)
def lost_in(run: Run) -> Lost:
    failure = restart = repeated = 0.0
    count, steps = 0, None
    for earlier, later in itertools.pairwise(run.attempts):
        ended = [
            sum(each.duration_ns for each in process.incidents if each.kind == "error")
            for process in earlier.processes
        ]
        failure += earlier.parts_ns.get("after_last_step", 0) + sum(ended) / len(ended)
        restart += later.gap_ns + later.parts_ns.get("start_up", 0)
        first, again, time = _repeated(earlier, later)
        repeated, count = repeated + min(again * time, earlier.parts_ns.get("steps", 0)), count + again
        steps = (first, first + again - 1) if again else steps
    return Lost(failure, restart, repeated, count, steps)


def find(run: Run) -> Iterator[Found]:
    if not (restarts := len(run.attempts) - 1):
        return
    lost = lost_in(run)
    whole = lost.failure + lost.restart + lost.repeated_steps
    yield Found(
        kind="restarts",
        title=f"{restarts:,} restart{'s' * (restarts > 1)} lost {duration(whole)}: {duration(lost.failure)} "
        f"in failing, {duration(lost.restart)} in starting again, and {duration(lost.repeated_steps)} in "
        f"taking {lost.repeats:,} steps twice.",
        advice=_how_often_to_save(run, restarts),
        share=min(whole / run.time_ns, 1),
        steps=lost.steps,
        subject="restarts",
        place="restart",
    )


def _how_often_to_save(run: Run, failures: int) -> str:
    """Young's interval, which makes the time to save and the time to repeat least together."""
    trainers = list(filter(None, map(_trainer, run.attempts)))
    rows = [row for each in trainers for row in each.tables.coarse("train")]
    saves, steps = sum(row.counts.get("checkpoint", 0) for row in rows), sum(row.steps for row in rows)
    if not saves:
        return (
            "No checkpoint was seen, so every step before a restart counts as lost. Save one regularly, "
            "and resume from it."
        )
    cost, working = (
        sum(row.phases_ns.get("checkpoint", 0) for row in rows) / saves,
        sum(row.time_ns for row in rows),
    )
    interval = math.sqrt(2 * cost * working / failures)
    every = max(round(interval * steps / max(working, 1)), 1)
    return (
        f"Save every {duration(interval)}, or {every:,} step{'s' * (every > 1)}, and not every "
        f"{steps / saves:,.0f}. A checkpoint takes {duration(cost)}, and the job has failed every "
        f"{duration(working / failures)} of training."
    )
