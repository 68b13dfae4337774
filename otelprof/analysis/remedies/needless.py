"""Work whose result is never used, or is known already."""

import itertools
from collections.abc import Iterator

from otelprof.analysis.remedies.calls import Call
from otelprof.analysis.remedies.remedy import Remedy, Saving, uses_transformers
from otelprof.analysis.remedies.step_cost import StepCost
from otelprof.analysis.wording import format_bytes
from otelprof.tables.rows import grouped

# A backward formula never calls these, so in a backward pass they are the forward pass again.
_LAYERS = ("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d")
# It leaves room for larger batches, and for gaps between the allocator's blocks.
_MOST_OF_DEVICE = 0.8
_TABLES = ("aten::arange", "aten::linspace", "aten::eye", "aten::tril", "aten::triu")
_RANDOM = ("aten::uniform_", "aten::normal_", "aten::bernoulli_", "aten::random_", "aten::randperm")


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
        how = ", or pass gradient_checkpointing=False to a Trainer" * uses_transformers(step)
        yield Remedy(
            "no_checkpointing",
            "run their forward pass again during the backward pass, mostly{at}",
            f"Switch activation checkpointing off{how}. That needs up to {format_bytes(round(needed))} more "
            "memory.",
            [Saving(call, 1, 1) for call in again],
            forward[_signature(max(layers, key=lambda call: call.work))],
            least_share=0.1,
        )


def _signature(call: Call) -> tuple[str, str, str]:
    return call.row.caller, call.row.op, call.row.shapes


def _spare_bytes(step: StepCost) -> float:
    """The host's limit is unknown, so there only a small rise counts as safe."""
    if not step.is_on_device:
        return step.process.host_memory.peak_bytes / 4
    devices = step.process.device_memory.values()
    used = max(devices, key=lambda each: each.peak_bytes, default=None)
    return _MOST_OF_DEVICE * used.capacity_bytes - used.peak_bytes if used else 0


def constants(step: StepCost) -> Iterator[Remedy]:
    # Only a backward pass shows which lines do not depend on the model.
    if not any(call.is_backward for call in step.calls):
        return
    placed = (call for call in step.calls if call.line and call.row.phase in ("forward", "backward"))
    for calls in grouped(placed, lambda call: call.line.whole_function).values():
        is_part_of_model = any(call.is_backward for call in calls)
        for own in grouped(calls, lambda call: call.line).values() if is_part_of_model else [calls]:
            table = next((call for call in own if call.row.caller in _TABLES), None)
            if table and not any(
                call.is_backward or call.is_product or call.row.op in _RANDOM for call in own
            ):
                yield Remedy(
                    "precompute",
                    f"build tensors from {table.row.caller}{{at}}, and those get no gradient",
                    "If they are the same in every step, build them once and keep them with register_buffer.",
                    [Saving(call, 1, 1) for call in own],
                    table,
                    least_share=0.1,
                )
