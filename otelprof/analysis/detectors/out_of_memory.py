"""Why a step ran out of memory or was killed for it, and what to do about that."""

import math
from typing import NamedTuple

from msgspec import structs

from otelprof.analysis.detectors import cached, leaks, memory, memory_growth
from otelprof.analysis.wording import format_bytes
from otelprof.tables.incidents import Incident
from otelprof.tables.memory import Calls, FailedAllocation, Footprint, Peak, batch_of, elements_in
from otelprof.tables.process import Process
from otelprof.tables.rows import Row
from otelprof.tables.site import Site

# A cause must account for this part of the memory.
_LEAST_SHARE = 0.05
# The driver's context and its libraries may take this much, or a quarter of a small device.
_CONTEXT_BYTES = 2 * 2**30
_WITHOUT_GRADIENTS = "Gradients were on, so each call built a graph. Evaluate under torch.no_grad()."
_PHASES = {
    "data": "while it fetched a batch",
    "forward": "in the forward pass",
    "no_grad": "in a pass without gradients",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "eval": "in evaluation",
    "checkpoint": "in a checkpoint",
    "collective": "in a collective",
    "compile": "while it compiled",
    "prefill": "in the prompt's pass",
    "decode": "while it generated tokens",
}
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


class Reason(NamedTuple):
    # Sentences for the end of the finding's title, each after a space.
    text: str
    advice: str
    # The line to edit, if that is not the one that failed.
    site: Site | None = None
    # `host` or `device`, if the text tells of its growth from step to step.
    has_grown: str = ""


class _Held(NamedTuple):
    """In bytes, on the host or the device that ran out. The first two are equal if they are unknown."""

    # The least between two steps.
    at_first: int
    before_step: int
    at_failure: int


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


def explain(process: Process, incident: Incident) -> Reason | None:
    """None unless the incident was for lack of memory."""
    if failed := incident.memory:
        # If training does not go on after a long evaluation, each of its calls is a step of inference.
        if incident.step_name == "infer" and "train" in process.steps:
            incident = structs.replace(incident, phase="eval")
        reason = _of_allocation(process, incident, failed)
        return reason._replace(text=_moment(incident) + _state(process, failed) + reason.text)
    if incident.cause == "memory" or (incident.signal == "SIGKILL" and _was_nearly_full(process)):
        return _of_kill(process, incident)
    return None


def _was_nearly_full(process: Process) -> bool:
    """A scheduler that kills a job for its memory leaves no count in the control group."""
    growths = (found for found in cached.found_by(memory_growth.find, process) if found.subject == "host")
    return any((found.ends_run_in_ns or math.inf) < _LEAST_SHARE * process.time_ns for found in growths)


def _moment(incident: Incident) -> str:
    where = f"at {incident.library_site}" if incident.library_site else ""
    parts = ", ".join(filter(None, (_PHASES.get(incident.phase), where)))
    return f" That was {parts}." if parts else ""


def _state(process: Process, failed: FailedAllocation) -> str:
    if failed.device == "cpu":
        return _on_host(process)
    if not failed.capacity_bytes:
        most = max((device.allocated_bytes for device in process.device_memory.values()), default=0)
        return f" Tensors already held {format_bytes(most)} there." if most else ""
    held, capacity = format_bytes(failed.allocated_bytes), format_bytes(failed.capacity_bytes)
    return f" Tensors already held {held} there, of {capacity}."


def _on_host(process: Process) -> str:
    host = process.host_memory
    if not host.mapped_bytes:
        return ""
    grown, since = host.mapped_bytes - host.first_mapped_bytes, ""
    if grown > _LEAST_SHARE * host.mapped_bytes:
        since = f", which is {format_bytes(grown)} more than in its first steps"
    held, resident = format_bytes(host.mapped_bytes), format_bytes(host.resident_bytes)
    return f" It already held {held}{since}, with {resident} resident."


def _rows_before(process: Process, incident: Incident) -> list[Row]:
    rows = process.tables.timeline(incident.step_name)
    return [row for row in rows if row.end_unix_ns <= incident.end_unix_ns]


def _held_on_host(sizes: list[int], at_failure: int) -> _Held:
    """A row's size is read during the step after it, so the last one may include some of the failed step."""
    if not (sizes := [size for size in sizes if size]):
        return _Held(at_failure, at_failure, at_failure)
    before = min(sizes[-2:])
    # An allocator that warms up has stopped growing by the middle of the run.
    has_levelled_off = 8 * (before - min(sizes[len(sizes) // 2 :])) <= before - min(sizes)
    return _Held(before if has_levelled_off else min(sizes), before, max(at_failure, before))


def _held(process: Process, incident: Incident, failed: FailedAllocation) -> _Held:
    if failed.device == "cpu":
        sizes = [row.mapped_bytes for row in _rows_before(process, incident)]
        return _held_on_host(sizes, process.host_memory.mapped_bytes)
    facts, before = process.steps.get(incident.step_name), incident.held_before_bytes
    least = facts.least_held_bytes.get(failed.device, before) if facts else before
    return _Held(least, before, failed.allocated_bytes)


def _of_kill(process: Process, incident: Incident) -> Reason:
    rows, host = _rows_before(process, incident), process.host_memory
    children = rows[-1].children_bytes if rows else 0
    held = _held_on_host([row.host_bytes for row in rows], host.peak_bytes + children)
    grown, in_step = held.before_step - held.at_first, held.at_failure - held.before_step
    if grown > max(in_step, _LEAST_SHARE * held.at_failure):
        reason = _of_growth(process, incident, grown, on_host=True)
        return reason._replace(text=f" It held {format_bytes(held.at_failure)}.{reason.text}")
    text, advice = _on_host(process), "Give the job more memory."
    if in_step > _LEAST_SHARE * held.at_failure:
        is_evaluating = "eval" in (incident.phase, process.pause)
        text += (
            f" {format_bytes(in_step)} of that came with this {'evaluation' if is_evaluating else 'step'}."
        )
        advice = "Hold less at once at that line, or give the job more memory."
    return Reason(text, advice)


def _of_growth(process: Process, incident: Incident, grown: float, on_host: bool) -> Reason:
    text = f" What it holds between steps had grown by {format_bytes(round(grown))}"
    rows = _rows_before(process, incident) or [Row(incident.number, incident.step_name, 0, 0)]
    cause = leaks.cause_of(process, rows, on_host, grown / max(sum(row.steps for row in rows), 1))
    text += f": {cause.text}." if cause.text else "."
    is_gathering = incident.step_name == "infer" and incident.phase == "eval" and cause.may_be_buffer
    advice = _on_gathering(on_device=not on_host) if is_gathering else cause.advice
    return Reason(text, advice, cause.site, "host" if on_host else "device")


def _of_allocation(process: Process, incident: Incident, failed: FailedAllocation) -> Reason:
    """Of several causes, the one with the most bytes is named."""
    peak = memory.recorded(process, with_failed=False).get(failed.device)
    held, capacity = _held(process, incident, failed), failed.capacity_bytes
    causes = {
        "batch": _for_larger_batch(process, incident, peak, failed),
        "growth": held.before_step - held.at_first,
        "calls": _piled_up(incident, held, failed),
    }
    room = _room_on_host(process, peak)
    outside = max(capacity - failed.free_bytes - failed.reserved_bytes, 0)
    if capacity:
        # The allocator's gaps cannot be foreseen, but this much did fit.
        room = failed.allocated_bytes
        if outside > min(_CONTEXT_BYTES, capacity / 4):
            causes["others"] = outside
        if is_fragmented(failed):
            causes["fragments"] = failed.reserved_bytes - failed.allocated_bytes
    cause, size = max(causes.items(), key=lambda entry: entry[1])
    needed = _needed_with_any_batch(process, incident.footprint or Footprint())
    if capacity and needed > (capacity if cause == "others" else capacity - outside):
        return _of_large_model(process, needed)
    if size <= _LEAST_SHARE * (capacity or max(room, held.at_failure - held.at_first)):
        advice = _on_usual_step(incident, peak, failed)
        if failed.device == "cpu" and _is_like_earlier_steps(process, incident):
            advice = "Earlier steps had fitted. Look for what has grown since, or give the job more memory."
        return Reason(_in_this_step(incident, held, failed), advice)
    if cause == "batch":
        usual = process.usual[incident.step_name]
        return Reason(
            f" Its batch was larger than usual: {incident.input_shape}, against at most {usual.input_shape}.",
            _on_larger_batch(incident, peak, room, elements_in(usual.input_shape)),
        )
    if cause == "growth":
        return _of_growth(process, incident, size, on_host=failed.device == "cpu")
    if cause == "calls":
        return _of_calls(incident, held, failed)
    if cause == "others":
        return Reason(
            f" Another {format_bytes(round(size))} were held outside torch's allocator.",
            "Look for another process on that device with `nvidia-smi`.",
        )
    return Reason(
        f" Another {format_bytes(round(size))} were reserved but unused, in pieces that were too small.",
        on_fragments(process),
    )


def _is_like_earlier_steps(process: Process, incident: Incident) -> bool:
    usual = process.usual.get(incident.step_name)
    if usual is None or not usual.steps or incident.phase in ("eval", "checkpoint"):
        return False
    return elements_in(incident.input_shape) <= elements_in(usual.input_shape)


def _of_large_model(process: Process, needed: int) -> Reason:
    if not process.optimizer:
        return Reason(
            f" The model cannot fit: it needs {format_bytes(needed)}.",
            "No smaller batch will do. Use a narrower type, or divide the model between devices.",
        )
    return Reason(
        " The model cannot fit: with its gradients and its optimizer's state it needs "
        f"{format_bytes(needed)}.",
        "No smaller batch will do. Shard the model over more devices with FSDP, train only adapters, use a "
        "narrower type or an optimizer with less state, or use a larger device.",
    )


def _piled_up(incident: Incident, held: _Held, failed: FailedAllocation) -> float:
    """The step's memory, if calls with inputs as large have fitted in it, and no backward pass was due."""
    calls, in_step = incident.calls or Calls(), held.at_failure - held.before_step
    is_inference = incident.phase == "eval" or not calls.with_grad
    has_fitted = calls.earlier >= 2 and elements_in(calls.last_shape) <= elements_in(calls.earlier_shape)
    # To join what has been gathered takes about as much again. A far larger request has another cause.
    is_in_proportion = 4 * in_step >= failed.requested_bytes
    return in_step + failed.requested_bytes if is_inference and has_fitted and is_in_proportion else 0


def _of_calls(incident: Incident, held: _Held, failed: FailedAllocation) -> Reason:
    calls = incident.calls or Calls()
    text = (
        f" What the model's calls leave behind piles up: {format_bytes(held.at_failure - held.before_step)} "
        f"after {calls.earlier + 1:,} calls."
    )
    on_device = failed.device != "cpu"
    if calls.with_grad:
        return Reason(text, _WITHOUT_GRADIENTS)
    if incident.phase != "eval":
        return Reason(text, "Keep less from each call, or make fewer at once, as with shorter sequences.")
    if "/transformers/trainer" in incident.library_site.file:
        advice = (
            "The Trainer gathers all logits for compute_metrics. Reduce them with "
            "preprocess_logits_for_metrics, as to their argmax, or set batch_eval_metrics=True."
        )
        return Reason(
            text, f"{advice} eval_accumulation_steps moves them to the host." if on_device else advice
        )
    return Reason(text, _on_gathering(on_device))


def _on_gathering(on_device: bool) -> str:
    advice = "Reduce each batch's outputs to what the metric needs before keeping them"
    return f"{advice}, or move them to the host." if on_device else f"{advice}."


def _for_larger_batch(
    process: Process, incident: Incident, peak: Peak | None, failed: FailedAllocation
) -> float:
    """The memory that the step needs beyond a usual one's."""
    row = process.usual.get(incident.step_name)
    usual = elements_in(row.input_shape) if row else 0
    # An evaluation's batches are not the step's.
    if incident.phase == "eval" or not usual or (elements := elements_in(incident.input_shape)) <= usual:
        return 0
    if peak and peak.input_shape:
        scaling = max((point.scaling_bytes for point in peak.curve), default=0)
        return scaling * (elements - usual) / elements_in(peak.input_shape)
    return (1 - usual / elements) * (
        failed.allocated_bytes + failed.requested_bytes - incident.held_before_bytes
    )


def _room_on_host(process: Process, peak: Peak | None) -> float:
    """The host's limit is unknown, but what was held at the failure did fit."""
    resting = min((sum(point.bytes) - point.scaling_bytes for point in peak.curve), default=0) if peak else 0
    return resting + process.host_memory.mapped_bytes - process.host_memory.first_mapped_bytes


def _needed_with_any_batch(process: Process, held: Footprint) -> int:
    trained = held.trainable_bytes if process.optimizer else 0
    state = held.optimizer_state_bytes
    # An optimizer makes its state in its first step.
    if all(each.steps <= 1 for each in process.steps.values()):
        state = max(state, _STATE.get(process.optimizer, 0) * trained)
    return held.parameter_bytes + max(held.gradient_bytes, trained) + state


def _in_this_step(incident: Incident, held: _Held, failed: FailedAllocation) -> str:
    """Only what is known of the failed step itself. Another step's peak may be made of other things."""
    text = ""
    if incident.phase == "eval" and incident.calls and incident.calls.last_shape:
        text = f" Its input was {incident.calls.last_shape}."
    if own := next((peak for peak in incident.peaks if peak.device == failed.device), None):
        return f"{text} The most was held by: {'; '.join(map(memory.described, own.holders[:3]))}."
    if held.before_step and (in_step := held.at_failure - held.before_step) > _LEAST_SHARE * held.at_failure:
        text += f" {format_bytes(in_step)} of that came with this step."
    return text


def _on_larger_batch(incident: Incident, peak: Peak | None, room: float, usual_elements: int) -> str:
    scale = memory.largest_scale(peak, room) if peak else None
    if peak is None or scale is None:
        return "Cap the size of a batch, or split such batches and accumulate their gradients."
    elements = max(math.floor(scale * elements_in(peak.input_shape)), usual_elements)
    batch = elements * batch_of(incident.input_shape) // elements_in(incident.input_shape)
    samples = f", which is {batch:,} such samples" if batch else ""
    cap = f"Cap a batch at about {elements:,} elements{samples}"
    return f"{cap}, or split larger ones and accumulate their gradients."


def _on_usual_step(incident: Incident, peak: Peak | None, failed: FailedAllocation) -> str:
    calls = incident.calls or Calls()
    if 0 < failed.capacity_bytes < failed.requested_bytes:
        return "That one tensor is larger than the device. Compute it in parts, or from smaller inputs."
    if incident.phase == "eval":
        return _WITHOUT_GRADIENTS if calls.with_grad else "Evaluate with smaller batches or shorter inputs."
    if incident.phase == "optimizer":
        return (
            "Activations are free by then, so a smaller batch will not do. Give the optimizer fused=True or "
            "foreach=False if it takes them, or use one with less state."
        )
    if incident.phase == "checkpoint":
        return "Save the state in shards, or without making a second copy of it there."
    if not incident.input_shape and peak is None:
        return (
            "No model had run yet. If this is the model, it cannot fit: shard it, or use a narrower "
            "type. Otherwise use a smaller batch."
        )
    advice = "Use a smaller batch"
    if batch_of(incident.input_shape) == 1:
        advice = "The batch is 1 already, so use smaller samples"
    elif incident.phase in ("forward", "backward"):
        advice += ", and accumulate gradients"
    advice += ", or give the job more memory." if failed.device == "cpu" else "."
    return advice + memory.advice_to_shrink(peak) if incident.phase in ("forward", "backward") else advice
