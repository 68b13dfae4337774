"""A model that is called on one sample at a time, although more are at hand."""

import itertools
from collections.abc import Iterator

from otelprof.analysis.remedies.calls import Call
from otelprof.analysis.remedies.remedy import Remedy, Saving, down_to
from otelprof.analysis.remedies.step_cost import FIXED_COST_NS, StepCost

_LEAST_SAMPLES = 4


def _take_one_sample(calls: list[Call]) -> bool:
    """Most matrix products multiply a single row."""
    products = [call for call in calls if call.row.op in ("aten::mm", "aten::addmm") and call.shapes[1:]]
    of_one_row = sum(call.calls for call in products if call.shapes[-2][0] == 1)
    return 2 * of_one_row > sum(call.calls for call in products)


def _savings(step: StepCost) -> list[Saving]:
    """A large batch shares each launch and each reading of a weight. The arithmetic stays."""

    def of_work(call: Call) -> float:
        if call.is_product:
            only_reads = step.memory_ns(call) > step.compute_ns(call)
            return down_to(call, step.compute_ns(call)) if only_reads else 0
        return down_to(call, step.floor_of(call)) if call.work < FIXED_COST_NS * call.calls else 0

    return [Saving(call, of_work(call), 1) for call in step.calls]


def _independent_samples(step: StepCost) -> int:
    """Prompts, or a loader's batches. Any other step may need the last one's result."""
    rows = step.process.rows_by_name[step.usual.name]
    # In a hand-written loop each token is a step, and the context becomes shorter with each new prompt.
    contexts = [row.context_tokens for row in step.recent if row.context_tokens]
    prompts = sum(later < earlier for earlier, later in itertools.pairwise(contexts))
    return prompts + sum(row.steps for row in rows if "prefill" in row.phases_ns or "data" in row.phases_ns)


def single_samples(step: StepCost) -> Iterator[Remedy]:
    run_ns = step.process.run_ns
    # A server that waits for its requests has none to put together.
    is_busy = run_ns.get("between_steps", 0) + run_ns.get("idle", 0) < run_ns.get("steps", 0) / 2
    if step.backward_passes or not is_busy or step.process.has_phase("backward"):
        return
    if _independent_samples(step) >= _LEAST_SAMPLES and _take_one_sample(step.calls):
        top = max(step.calls, key=lambda call: call.work)
        yield Remedy(
            "larger_batch",
            "run the model{at} on one sample at a time, so each pays for every op and reads every weight",
            "Put several prompts or samples in one batch. Each then waits for its whole batch.",
            _savings(step),
            top.at_users_line(),
            least_share=0.3,
        )
