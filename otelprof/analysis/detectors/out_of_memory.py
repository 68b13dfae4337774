"""Why a step ran out of memory, and what to do about that."""

import math

from otelprof.analysis.detectors import memory, memory_growth
from otelprof.analysis.wording import format_bytes
from otelprof.tables.incidents import Incident
from otelprof.tables.memory import FailedAllocation, Footprint, Peak, batch_of, elements_in
from otelprof.tables.process import Process

# A cause must account for this part of the memory.
_LEAST_SHARE = 0.05
# The driver's context and its libraries may take this much, or a quarter of a small device.
_CONTEXT_BYTES = 2 * 2**30
# Batches of different sizes leave gaps between the allocator's blocks.
_MARGIN = 0.85
# The state that an optimizer will make, in times its parameters.
_STATE = {
    "Adam": 2,
    "AdamW": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Adamax": 2,
    "Adadelta": 2,
    "Adagrad": 1,
    "RMSprop": 1,
}


def on_fragments(process: Process) -> str:
    # An expandable segment gives back only whole pages of 20 MiB.
    pinned = "make the small tensors that live long before the others, or move them to the host."
    if process.has_expandable_segments:
        return f"The memory is fragmented even with expandable segments, so {pinned}"
    return (
        f"The memory is fragmented. Set PYTORCH_ALLOC_CONF=expandable_segments:True. If it recurs, {pinned}"
    )


def is_fragmented(failed: FailedAllocation) -> bool:
    unused = failed.reserved_bytes - failed.allocated_bytes
    return failed.free_bytes < failed.requested_bytes <= failed.free_bytes + unused


def explain(process: Process, incident: Incident, failed: FailedAllocation) -> tuple[str, str]:
    """Sentences for the finding's title, and its advice. Of several causes, it names the largest."""
    peak = memory.recorded(process, with_failed=False).get(failed.device)
    own = next((each for each in incident.peaks if each.device == failed.device), None)
    causes = {
        "batch": _for_larger_batch(process, incident, peak, failed),
        "growth": _grown(process, incident, failed),
    }
    text, room = "", _room_on_host(process, peak)
    if capacity := failed.capacity_bytes:
        text = (
            f" Tensors already held {format_bytes(failed.allocated_bytes)} there, of "
            f"{format_bytes(capacity)}."
        )
        outside = max(capacity - failed.free_bytes - failed.reserved_bytes, 0)
        room = memory.USABLE * (capacity - outside)
        causes["others"] = outside * (outside > min(_CONTEXT_BYTES, capacity / 4))
        causes["fragments"] = (failed.reserved_bytes - failed.allocated_bytes) * is_fragmented(failed)
    cause, size = max(causes.items(), key=lambda each: each[1])
    needed = _needed_with_any_batch(process, incident.footprint or Footprint())
    held = _holders(own or peak, own is not None)
    if capacity and needed > (capacity if cause == "others" else room):
        return (
            f"{text} The model cannot fit: with its gradients and its optimizer's state it needs "
            f"{format_bytes(needed)}.",
            "No smaller batch will do. Shard the model with FSDP, train only adapters, use a narrower type "
            "or an optimizer with less state, or use a larger device.",
        )
    if size <= _LEAST_SHARE * (capacity or room):
        advice = on_fragments(process) if is_fragmented(failed) else _on_usual_batch(incident, peak, failed)
        return text + held, advice
    if cause == "batch":
        usual = process.usual[incident.step_name]
        return (
            f"{text} Its batch was larger than usual: {incident.input_shape}, against at most "
            f"{usual.input_shape}.{held}",
            _on_larger_batch(incident, peak, room),
        )
    if cause == "growth":
        rows = process.tables.ranges(incident.step_name).rows
        site = memory_growth.kept_at(rows, size / max(sum(row.steps for row in rows), 1))
        return (
            f"{text} What it holds between steps had grown by {format_bytes(round(size))}"
            + (f": tensors from {site} are kept." if site else f".{held}"),
            memory.ON_LEAKS,
        )
    if cause == "others":
        return (
            f"{text} Another {format_bytes(round(size))} were held outside torch's allocator.",
            "Look for another process on that device with `nvidia-smi`.",
        )
    return (
        f"{text} Another {format_bytes(round(size))} were reserved but unused, in "
        "pieces that were too small.",
        on_fragments(process),
    )


def _for_larger_batch(
    process: Process, incident: Incident, peak: Peak | None, failed: FailedAllocation
) -> float:
    """The memory that the step needs beyond a usual one's."""
    row = process.usual.get(incident.step_name)
    usual = elements_in(row.input_shape) if row else 0
    if not usual or (elements := elements_in(incident.input_shape)) <= usual:
        return 0
    if peak and peak.input_shape:
        scaling = max((point.scaling_bytes for point in peak.curve), default=0)
        return scaling * (elements - usual) / elements_in(peak.input_shape)
    return (1 - usual / elements) * (
        failed.allocated_bytes + failed.requested_bytes - incident.held_before_bytes
    )


def _grown(process: Process, incident: Incident, failed: FailedAllocation) -> float:
    if failed.device == "cpu":
        grown = process.host_memory.mapped_bytes - process.host_memory.first_mapped_bytes
        return grown if any(memory_growth.find(process)) else 0
    totals = process.steps.get(incident.step_name)
    least = totals.least_held_bytes.get(failed.device) if totals else None
    return 0 if least is None else incident.held_before_bytes - least


def _room_on_host(process: Process, peak: Peak | None) -> float:
    """The host's limit is unknown, but what was held at the failure did fit."""
    resting = min((sum(point.bytes) - point.scaling_bytes for point in peak.curve), default=0) if peak else 0
    return resting + process.host_memory.mapped_bytes - process.host_memory.first_mapped_bytes


def _needed_with_any_batch(process: Process, held: Footprint) -> int:
    trained = held.trainable_bytes * bool(process.optimizer)
    state = held.optimizer_state_bytes
    # An optimizer makes its state in its first step.
    if all(each.steps <= 1 for each in process.steps.values()):
        state = max(state, _STATE.get(process.optimizer, 0) * trained)
    return held.parameter_bytes + max(held.gradient_bytes, trained) + state


def _holders(peak: Peak | None, is_own: bool) -> str:
    if not peak:
        return ""
    listed = "; ".join(map(memory.described, peak.holders[:3]))
    return (
        f" The most was held by: {listed}."
        if is_own
        else f" In step {peak.step}, the peak was mostly: {listed}."
    )


def _on_larger_batch(incident: Incident, peak: Peak | None, room: float) -> str:
    scale = memory.largest_scale(peak, _MARGIN * room) if peak else None
    if not (peak and scale):
        return "Cap the size of a batch, or split such batches and accumulate their gradients."
    elements = math.floor(scale * elements_in(peak.input_shape))
    batch = elements * batch_of(incident.input_shape) // elements_in(incident.input_shape)
    samples = f", which is {batch:,} such samples" if batch else ""
    cap = f"Cap a batch at about {elements:,} elements{samples}"
    return f"{cap}, or split larger ones and accumulate their gradients."


def _on_usual_batch(incident: Incident, peak: Peak | None, failed: FailedAllocation) -> str:
    if failed.device == "cpu":
        return "Give the job more memory, use a smaller batch, or find what grows."
    if not incident.input_shape and peak is None:
        return (
            "No model had run yet. If this is the model, it cannot fit: shard it, or use a narrower "
            "type. Otherwise use a smaller batch."
        )
    return f"Use a smaller batch, and accumulate gradients. {memory.advice_to_shrink(peak)}"
