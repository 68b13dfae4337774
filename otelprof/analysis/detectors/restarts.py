"""`restarts`: the time lost to failures, to starting again, and to steps that were taken twice."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from otelprof.analysis import edits
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.detectors import checkpoints
from otelprof.analysis.wording import duration
from otelprof.tables.attempts import Attempt
from otelprof.tables.process import Process
from otelprof.tables.run import Run

# More frequent checkpoints would save seconds, and wear the storage.
_SHORTEST_INTERVAL_NS = 60 * 10**9


class Lost(NamedTuple):
    # From the last step that ended until the process had gone, and from then until its next steps.
    failure: float
    restart: float
    repeated_steps: float
    repeats: int
    # The first and the last that were repeated.
    steps: tuple[int, int] | None


def _trainer(attempt: Attempt) -> Process | None:
    having = [
        process for process in attempt.processes if "train" in process.steps and process.timed_steps("train")
    ]
    return max(having, key=_time_in_checkpoints, default=None)


def _time_in_checkpoints(process: Process) -> int:
    return sum(row.phases_ns.get("checkpoint", 0) for row in process.rows_by_name["train"])


def _first_number(process: Process) -> int:
    """A process's first step is its start-up, and comes before the timed ones."""
    return (process.steps["train"].first_number or 0) - 1


def _repeated(earlier: Attempt, later: Attempt) -> tuple[int, int, float]:
    """The first step that the later attempt took again, how many it did, and the time of each."""
    if (before := _trainer(earlier)) is None:
        return 0, 0, 0
    first, after, count = _first_number(before), _trainer(later), before.timed_steps("train")
    end, resumed = first + 1 + count, _first_number(after) if after else first
    if resumed <= first:
        # Its steps are not numbered on, so it is taken to resume from the last checkpoint.
        saved = (row.last_number for row in before.tables.timeline("train") if row.steps_with("checkpoint"))
        resumed = max(saved, default=first)
    return resumed, max(end - resumed, 0), before.timed_ns("train") / count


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


def find(run: Run) -> Iterator[Candidate]:
    if not (restarts := len(run.attempts) - 1):
        return
    lost = lost_in(run)
    whole = lost.failure + lost.restart + lost.repeated_steps
    yield Candidate(
        kind="restarts",
        title=f"{restarts:,} restart{'s' * (restarts > 1)} lost {duration(whole)}: {duration(lost.failure)} "
        f"in failing, {duration(lost.restart)} in starting again, and {duration(lost.repeated_steps)} in "
        f"taking {lost.repeats:,} steps twice.",
        advice=_how_often_to_save(run, restarts),
        steps=lost.steps,
        subject="restarts",
        claims=[Claim(Selection(part=("restarts",)), whole)],
    )


def _how_often_to_save(run: Run, failures: int) -> str:
    """Young's interval, which makes the time to save and the time to repeat least together."""
    trainers = list(filter(None, map(_trainer, run.attempts)))
    rows = [row for each in trainers for row in each.tables.timeline("train")]
    saves, steps = sum(row.steps_with("checkpoint") for row in rows), sum(row.steps for row in rows)
    if not saves:
        return (
            "No checkpoint was seen, so every step before a restart counts as lost. Save one regularly, "
            "and resume from it."
        )
    cost, working = (
        sum(row.phases_ns.get("checkpoint", 0) for row in rows) / saves,
        sum(row.time_ns for row in rows),
    )
    between_failures = working / failures
    facts = (
        f"A checkpoint takes {duration(cost)}, and the job has failed every {duration(between_failures)} of "
        "training."
    )
    # The formula assumes that many checkpoints fit between two failures.
    interval = max(math.sqrt(2 * cost * between_failures), _SHORTEST_INTERVAL_NS)
    if 2 * interval > between_failures:
        return f"Mend what ends the job, since no interval between checkpoints makes up for that. {facts}"
    every = max(round(interval * steps / max(working, 1)), 1)
    apart = checkpoints.steps_apart(max(trainers, key=_time_in_checkpoints), "train")
    # Within a factor of two, saving and repeating cost at most a quarter more than at the best interval.
    if every / 2 <= apart <= 2 * every:
        return f"Mend what ends the job. Saving every {apart:,.0f} steps is about right. {facts}"
    instruction = edits.edit_for(trainers[-1], "save_interval", every).instruction
    return (
        f"Save every {duration(interval)}, or {every:,} step{'s' if every > 1 else ''}, and not every "
        f"{apart:,.0f}. {f'{instruction}. ' if instruction else ''}{facts}"
    )
