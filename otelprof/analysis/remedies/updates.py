"""Gradients and the optimizer."""

import math
import re
from collections.abc import Iterator

from otelprof.analysis.edits import edit_for
from otelprof.analysis.remedies.remedy import NUMERICS, Remedy, Saving
from otelprof.analysis.remedies.step_cost import StepCost
from otelprof.tables.rows import grouped

# A fused update reads a parameter, its gradient and its state, and writes all but the gradient.
_FUSED_PASSES = {"Adam": 7, "AdamW": 7, "Adagrad": 5}
# `addcdiv_` reads three tensors and writes one, each as large as the parameters.
_PASSES_OF_ADDCDIV = 4
_MOST_ROWS_USED = 0.1


def fused_optimizer(step: StepCost) -> Iterator[Remedy]:
    for name, calls in grouped(step.calls, lambda call: call.row.range).items():
        found = re.fullmatch(r"Optimizer\.step#(\w+)\.step", name)
        # A closure runs the model inside the optimizer's range.
        calls = [call for call in calls if call.row.phase == "optimizer" and not call.module]
        # Another library's optimizer may have the same name, but not this op.
        last_ops = [call for call in calls if call.row.op.endswith("addcdiv_") and call.bytes]
        if not (found and found[1] in _FUSED_PASSES and last_ops):
            continue
        # torch has a fused Adagrad only for the CPU.
        if found[1] == "Adagrad" and step.is_on_device:
            continue
        parameter_bytes = sum(call.bytes for call in last_ops) / _PASSES_OF_ADDCDIV
        saved = max(1 - _FUSED_PASSES[found[1]] * parameter_bytes / sum(call.bytes for call in calls), 0)
        edit = edit_for(step.process, "fused_optimizer")
        built = step.process.built.get("optimizer")
        if built and built.class_name == found[1] and not built.accepts_fused:
            continue
        yield Remedy(
            "fused_optimizer",
            f"update their parameters with {found[1]}, which is not fused and passes over each many times",
            f"{edit.instruction or f'Pass fused=True to {found[1]}'}.",
            [Saving(call, saved, 1) for call in calls],
            site=edit.site,
        )


def zeroed_gradients(step: StepCost) -> Iterator[Remedy]:
    zeroing = [call for call in step.calls if call.row.range.startswith("Optimizer.zero_grad#")]
    # On the host, new gradients cost page faults, which can take longer than zeroing the old ones.
    # A CUDA graph needs its gradients to stay where they are.
    if zeroing and step.is_on_device and not step.process.has_phase("graph"):
        adding = (
            call for call in step.calls if call.row.backward_node.endswith("AccumulateGrad") and call.bytes
        )
        yield Remedy(
            "set_to_none",
            "fill their gradients with zeros{at}, and then add to them",
            "Call zero_grad(set_to_none=True). A parameter that gets no gradient is then not updated.",
            [Saving(call, 1, 1) for call in zeroing]
            + [Saving(call, 1 / max(step.backward_passes, 1)) for call in adding],
            zeroing[0],
        )


def sparse_gradients(step: StepCost) -> Iterator[Remedy]:
    ops = {call.row.op for call in step.calls}
    # Neither NCCL nor the clipping of gradients takes sparse tensors.
    needs_dense = "aten::_foreach_norm" in ops or (step.is_on_device and step.process.world_size > 1)
    if needs_dense or not any(op.endswith("dense_backward") for op in ops):
        return
    lookups = (
        call
        for call in step.calls
        if call.row.op in ("aten::embedding", "aten::embedding_bag") and call.shapes[1:]
    )
    for table, own in grouped(lookups, lambda call: call.shapes[0]).items():
        modules = {call.module for call in own}
        tables = len(
            {row.module for row in step.latest_ops if row.shapes in {call.row.shapes for call in own}} - {""}
        )
        used = sum(call.calls * math.prod(call.shapes[1]) for call in own) / max(tables, 1) / table[0]
        calls = [call for call in step.calls if table in call.shapes or table[::-1] in call.shapes]
        # A table that is also the output layer has a dense gradient.
        if used <= _MOST_ROWS_USED and not any(call.is_product for call in calls):
            later = [
                call for call in calls if call.is_backward or call.module not in modules or not call.module
            ]
            yield Remedy(
                "sparse_gradients",
                f"make and apply a dense gradient for an embedding of {table[0]:,} rows{{at}}, of which "
                f"at least {math.floor(100 * (1 - used))}% get only zeros",
                "Give the embedding sparse=True, and update it with SparseAdam, Adagrad or plain SGD. Rows "
                f"that are not used then get no momentum or weight decay. {NUMERICS}",
                [Saving(call, 1 - used) for call in later],
                own[0],
                least_share=0.25,
            )


def gradient_sync(step: StepCost) -> Iterator[Remedy]:
    passes, memory = step.backward_passes, step.process.steps[step.usual.name].memory
    wrapped = [call for call in step.calls if call.row.range == "DistributedDataParallel.forward"]
    if passes < 2 or not (wrapped and memory and memory.gradient_bytes and step.recent):
        return
    sums = [own for row in step.recent for own in row.collectives if own.kind == "all_reduce"]
    reduced = sum(own.bytes for own in sums) / len(step.recent)
    # A hook may send half as many bytes.
    if reduced > max(0.45 * passes, 1.5) * memory.gradient_bytes:
        saved = 1 - 1 / passes
        yield Remedy(
            "no_sync",
            f"reduce their gradients in each of their {passes} backward passes",
            "Run all but the last forward and backward pass of a step under the model's no_sync().",
            [Saving(call, saved, saved) for call in step.calls if "reducer::" in call.row.caller],
            wrapped[0],
            {"collective": saved * step.phases.get("collective", 0)},
        )
