"""The figures for a whole cycle, where a rollout comes once in several updates."""

from otelprof.analysis.summary.schema import Cycle, RolloutLine
from otelprof.tables.memory import elements_in
from otelprof.tables.merging import merged
from otelprof.tables.process import Process
from otelprof.tables.rows import Row, per_step, total, without_pauses

_TOP_LINES = 10
# A validation's last batch may be short.
_SMALLER = 0.8


def of_steps(name: str, process: Process) -> Cycle | None:
    """The ranks of a job have the same cycle, so one stands for all."""
    rows = [row for row in process.usual_rows(name) if row.is_timed and row.backward_passes]
    with_rollout = [row for row in rows if row.has_many_passes]
    without = [row for row in rows if not row.has_many_passes]
    if not with_rollout or not without:
        return None
    rollouts, updates = merged(with_rollout), merged(without)
    if rollouts.steps < 2 or not _collects_data(rollouts, updates):
        return None
    # The first rollout is part of start-up, so the counts of the two kinds give only a rough ratio.
    steps = _distance(name, process) or process.timed_steps(name) / rollouts.steps
    if steps < 2:
        return None
    of_rollout, of_update = (without_pauses(row.means(row.phases_ns)) for row in (rollouts, updates))
    phases = total([of_rollout, {phase: (steps - 1) * time for phase, time in of_update.items()}])
    lines = total(
        {place.site: cost.host_ns}
        for place, cost in process.profile.of_rows(with_rollout)
        if place.phase == "no_grad" and place.site
    )
    return Cycle(
        steps=steps,
        time_ns=sum(phases.values()),
        rollout_ns=max(sum(of_rollout.values()) - sum(of_update.values()), 0),
        update_ns=sum(of_update.values()),
        model_calls=rollouts.no_grad_passes / rollouts.steps - updates.no_grad_passes / updates.steps,
        output_tokens=rollouts.output_tokens / rollouts.steps,
        phase_ns=phases,
        rollout_lines=[RolloutLine(*line) for line in per_step([lines], rollouts.steps).items()][:_TOP_LINES],
    )


def _collects_data(rollouts: Row, updates: Row) -> bool:
    """A validation in training mode has many passes too, but fetches batches like those of training."""
    more_elements = rollouts.elements / rollouts.steps - updates.elements / updates.steps
    elements_a_pass = more_elements * rollouts.steps / max(rollouts.no_grad_passes, 1)
    fetching, usual_fetching = (row.means(row.phases_ns).get("data", 0) for row in (rollouts, updates))
    is_smaller = elements_a_pass < _SMALLER * elements_in(updates.input_shape)
    return bool(rollouts.output_tokens) or (is_smaller and fetching <= 2 * usual_fetching)


def _distance(name: str, process: Process) -> float:
    """The mean number of steps from one recent rollout to the next, or 0 if there are too few."""
    places = [row.position for row in process.tables.recent(name) if row.has_many_passes]
    return (places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else 0
