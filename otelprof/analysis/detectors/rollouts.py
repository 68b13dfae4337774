"""`waste`: an agent runs its policy on one observation at a time. This needs no recorded ops."""

from collections.abc import Iterator

from otelprof.analysis import edits
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.wording import duration
from otelprof.tables.merging import merged
from otelprof.tables.process import Process
from otelprof.tables.rows import USUAL, Row

_LEAST_SHARE = 0.15
# A slower environment takes as long for each move, however many of them are stepped in one process.
_LEAST_SHARE_IN_POLICY = 1 / 3


def find(process: Process) -> Iterator[Candidate]:
    # A job that fetches its data is no agent.
    if process.has_phase("data"):
        return
    for name in process.steps:
        usual, rows = process.usual[name], [row for row in process.usual_rows(name) if _acts(row)]
        # A job that also trains on single samples has no batches to make.
        if not rows or usual.input_shape.startswith("[1,"):
            continue
        acting = merged(rows)
        share_of_passes = min(acting.single_sample_passes / max(acting.no_grad_passes, 1), 1)
        time_ns = acting.phases_ns.get("no_grad", 0) * share_of_passes
        lines = [line for line in acting.lines if line.phase == "no_grad" and not line.thread]
        in_policy = [line for line in lines if line.in_model]
        in_policy_ns = sum(line.time_ns for line in in_policy)
        is_policy_costly = in_policy_ns > _LEAST_SHARE_IN_POLICY * sum(line.time_ns for line in lines)
        if time_ns < _LEAST_SHARE * usual.time_ns or not is_policy_costly:
            continue
        site = edits.edit_for(process, "environments").site
        site = site or max(in_policy, key=lambda line: line.time_ns).site
        rollouts = Selection(name=name, outcome=USUAL, phases=("no_grad",))
        yield Candidate(
            kind="waste",
            title=f"Rollouts take {time_ns / usual.time_ns:.0%} of the time, and run the policy on one "
            f"observation at a time: a move takes {duration(time_ns / acting.single_sample_passes)}.",
            advice=f"Step several environments together at {site}, so that the policy gets a batch. Keep the "
            "number of moves for each update as it is.",
            share_is_bound=True,
            subject="more_environments",
            site=site,
            step_name=name,
            claims=[Claim(rollouts, time_ns * acting.own_share, process.rank)],
            stated_ns=time_ns,
        )


def _acts(row: Row) -> bool:
    """Its steps train, and make several passes on single samples that are not tokens."""
    return row.backward_passes > 0 and not row.output_tokens and row.single_sample_passes > row.steps
