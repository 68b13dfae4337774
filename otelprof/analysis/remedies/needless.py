"""Work whose result is never used, or is known already."""

import itertools
import math
from collections.abc import Iterator

from otelprof.analysis.remedies.calls import Call
from otelprof.analysis.remedies.remedy import Remedy, Saving, with_trainers_option
from otelprof.analysis.remedies.step_cost import StepCost
from otelprof.analysis.wording import format_bytes
from otelprof.tables.rows import grouped

# A backward formula never calls these, so in a backward pass they are the forward pass again.
_LAYERS = ("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d")
# It leaves room for larger batches, and for gaps between the allocator's blocks.
_MOST_OF_MEMORY = 0.8
_TABLES = ("aten::arange", "aten::linspace", "aten::eye", "aten::tril", "aten::triu")
# The ops with which torch.distributions checks a constraint.
_CHECKS = frozenset(
    f"aten::{op}"
    for op in ("_is_all_true", "is_nonzero", "all", "eq", "ge", "gt", "le", "lt", "__and__", "remainder")
)


def unused_gradients(step: StepCost) -> Iterator[Remedy]:
    own = [call for call in step.calls if call.row.unused_gradients]
    # A layer spends as long on its weights' gradient as on its input's.
    parts = {call: 1 if call.row.unused_gradients == "all" else 0.5 for call in own if call.is_backward}
    if parts:
        top = max(parts, key=lambda call: call.work)
        layers = (row for row in step.latest_ops if row.unused_gradients and row.caller in _LAYERS)
        paths = (row.module.split(".") for row in layers)
        alike = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        shared = ".".join(names[0] for names in alike)
        yield Remedy(
            "freeze",
            f"compute gradients that no optimizer uses, in {shared or top.row.module}{{at}}",
            "Call requires_grad_(False) on what is not meant to be trained. If it is meant to be, give it to "
            "the optimizer.",
            [Saving(call, part, part) for call, part in parts.items()],
            top,
        )


def recomputation(step: StepCost) -> Iterator[Remedy]:
    forward = {_signature(call): call for call in step.calls if not call.is_backward}
    again = [call for call in step.calls if call.is_backward and _signature(call) in forward]
    if not (layers := [call for call in again if call.row.caller in _LAYERS]):
        return
    # An op writes at most about half of the bytes that it moves.
    needed = sum(call.bytes for call in again) / 2 / max(step.backward_passes, 1)
    if needed < _spare_bytes(step):
        remedy = Remedy(
            "no_checkpointing",
            "run their forward pass again during the backward pass, mostly{at}",
            "Switch activation checkpointing off.",
            [Saving(call, 1, 1) for call in again],
            forward[_signature(max(layers, key=lambda call: call.work))],
            least_share=0.1,
        )
        caveat = f"That needs up to {format_bytes(round(needed))} more memory."
        yield with_trainers_option(remedy, step, "no_checkpointing", caveat)


def _signature(call: Call) -> tuple[str, str, str]:
    return call.row.caller, call.row.op, call.row.shapes


def _spare_bytes(step: StepCost) -> float:
    process = step.process
    if not step.is_on_device:
        used_bytes = process.host_memory.peak_bytes
        room_bytes = (process.free_host_bytes or 0) / process.ranks_on_host
        return _MOST_OF_MEMORY * (used_bytes + room_bytes) - used_bytes
    devices = step.process.device_memory.values()
    used = max(devices, key=lambda memory: memory.peak_bytes, default=None)
    return _MOST_OF_MEMORY * used.capacity_bytes - used.peak_bytes if used else 0


def constants(step: StepCost) -> Iterator[Remedy]:
    constant = (
        call
        for call in step.calls
        if call.line and not call.is_backward and math.isclose(call.constant_calls, call.calls)
    )
    for calls in grouped(constant, lambda call: call.line.whole_function).values():
        table = next((call for call in calls if call.row.caller in _TABLES), None)
        # Shapes that follow the batch show that the values do too.
        if table and len(step.recording.steps) > 1 and all(math.isclose(call.presence, 1) for call in calls):
            yield Remedy(
                "precompute",
                f"build tensors from {table.row.caller}{{at}}, of the same shapes each time and from no "
                "input or weight",
                "Build them once, and keep them with register_buffer.",
                [Saving(call, 1, 1) for call in calls],
                table,
                least_share=0.1,
                is_rewrite=True,
            )


def validation(step: StepCost) -> Iterator[Remedy]:
    """In torch, only `torch.distributions` calls `_is_all_true` outside another op."""
    checks = [call for call in step.calls if call.row.op == "aten::_is_all_true" and call.outer_calls]
    lines = {call.line for call in checks}
    if checks:
        yield Remedy(
            "no_validation",
            f"check the arguments of torch.distributions {sum(call.calls for call in checks):,.0f} times, "
            "mostly{at}",
            "Call torch.distributions.Distribution.set_default_validate_args(False) at the start. A NaN in "
            "a distribution then raises no error.",
            [Saving(call, 1, 1) for call in step.calls if call.line in lines and call.row.caller in _CHECKS],
        )
