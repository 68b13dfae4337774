"""Python loops around ops."""

import math
from collections.abc import Iterator

from otelprof.analysis.remedies.calls import Call
from otelprof.analysis.remedies.remedy import Remedy, Saving, down_to
from otelprof.analysis.remedies.step_cost import StepCost
from otelprof.tables.rows import grouped

_LEAST_TURNS = 16
# These loops are a library's, go over samples or parameters, or make one token from the last.
_OWN_LOOPS = ("data", "optimizer", "decode", "prefill")
_INDEXING = ("SelectBackward", "SliceBackward")
# Python gets a tensor's values through these, as in `item()`, `if`, `tolist()` and `numpy()`.
_READS = ("aten::item", "aten::is_nonzero", "aten::resolve_conj")
_ADDS = ("aten::add", "aten::add_")
# Ops on whole tensors leave the cache, and must still be faster by this much.
_LEAST_SPEED_UP = 3
_TINY_BYTES = 16 * 2**10


def _in_loops(step: StepCost) -> list[Call]:
    least = _LEAST_TURNS * max(step.backward_passes, 1)
    # A loop with no gradients in a training step is a rollout, in which each turn needs the last.
    left_alone = (*_OWN_LOOPS, "no_grad") if step.backward_passes else _OWN_LOOPS
    return [call for call in step.calls if call.turns >= least and call.row.phase not in left_alone]


def indexing(step: StepCost) -> Iterator[Remedy]:
    # The pieces of a split tensor would not see what the loop writes into it.
    if any("CopySlices" in call.row.backward_node for call in _in_loops(step)):
        return
    backward = (call for call in _in_loops(step) if call.row.backward_node.startswith(_INDEXING))
    for calls in grouped(backward, lambda call: call.line).values():
        turns, node = calls[0].turns, calls[0].row.backward_node
        # In a loop of tiny ops, this is the smaller trouble.
        if step.is_on_device or sum(call.work for call in calls) > sum(call.launch for call in calls):
            yield Remedy(
                "unbind",
                f"index one tensor {turns:,.0f} times{{at}}, and {node} makes and adds a gradient of "
                "its whole size each time",
                "Split it once before the loop, with unbind(), split() or chunk().",
                [Saving(call, 1 - 2 / turns, 1 - 1 / turns) for call in calls],
                is_rewrite=True,
            )


def growing_tensor(step: StepCost) -> Iterator[Remedy]:
    joins = (call for call in _in_loops(step) if call.row.op == "aten::cat" and not call.is_backward)
    for calls in grouped(joins, lambda call: call.line).values():
        if len({call.row.shapes for call in calls}) >= _LEAST_TURNS and not _is_read_as_it_grows(step, calls):
            turns = calls[0].turns
            yield Remedy(
                "concatenate_once",
                f"copy a growing tensor {turns:,.0f} times with torch.cat{{at}}",
                "Collect the pieces in a list, and call torch.cat or torch.stack once after the loop.",
                [Saving(call, 1 - 2 / turns, 1 - 1 / turns) for call in calls],
                is_rewrite=True,
            )


def _is_read_as_it_grows(step: StepCost, joins: list[Call]) -> bool:
    """A cache of keys, or a sequence that is being generated, is needed whole in every turn."""
    grown = {max(call.listed_shapes, key=math.prod, default=()) for call in joins}
    readers = (call for call in step.calls if call.row.caller != "aten::cat" and not call.is_backward)
    read = grown & {shape for call in readers for shape in call.shapes}
    return 2 * len(read) > len(grown)


def tiny_ops(step: StepCost) -> Iterator[Remedy]:
    # A value that Python has read may go into the next turn, as an action does through an environment.
    reads = sum(
        call.outer_calls for call in step.calls if call.row.op in _READS and call.row.phase != "optimizer"
    )
    for calls in grouped(_in_loops(step), lambda call: call.line.whole_function).values():
        if 2 * reads >= max(call.turns for call in calls) or not _are_independent(calls):
            continue
        savings = [Saving(call, down_to(call, _batched_ns(step, call)), 1 - 1 / call.turns) for call in calls]
        whole = sum(call.work + call.launch for call in calls)
        left = sum(call.work * (1 - part) + call.launch * (1 - launch) for call, part, launch in savings)
        if whole > _LEAST_SPEED_UP * left and _are_tiny(step, calls):
            ops = sum(call.outer_calls for call in calls if not call.is_backward)
            yield Remedy(
                "vectorize",
                f"run {ops:,.0f} tiny ops in a Python loop{{at}}",
                "No turn needs more of the last than a running sum, so replace the loop with ops on whole "
                "tensors, such as sum or cumsum, or with torch.vmap. Whole tensors need more memory.",
                savings,
                is_rewrite=True,
            )


def _are_independent(calls: list[Call]) -> bool:
    """The loop computes, with like tensors in each turn, and only its sums need the last turn's results."""
    computing = [call for call in calls if call.flops and not call.is_backward]
    if not computing or not all(call.rounds for call in computing):
        return False
    others = [call for call in computing if call.row.op not in _ADDS]
    return _LEAST_TURNS * sum(call.rounds for call in others) <= 2 * sum(call.calls for call in others)


def _are_tiny(step: StepCost, calls: list[Call]) -> bool:
    """On the host, a loop over larger pieces can beat ops on whole tensors, which do not fit in the cache."""
    own = [call for call in calls if call.bytes and not call.is_backward]
    size = sum(call.bytes for call in own) / max(sum(call.calls for call in own), 1)
    return step.is_on_device or size < _TINY_BYTES or any(call.is_product for call in own)


def _batched_ns(step: StepCost, call: Call) -> float:
    """Weights are then read once, and their gradients need not be added up."""
    adds_gradients = call.is_backward and call.row.caller in _ADDS
    if adds_gradients or call.row.backward_node.startswith(_INDEXING):
        return step.memory_ns(call) / call.turns
    if call.is_product:
        return max(step.compute_ns(call), step.memory_ns(call) / call.turns)
    return step.floor_of(call)
