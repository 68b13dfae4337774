"""A run's peaks of memory, the largest batch that would fit, and what changes would save."""

import heapq
import math

from msgspec import structs

from otelprof.analysis.detectors import cached, memory_growth
from otelprof.analysis.wording import format_bytes
from otelprof.tables.memory import Holder, Peak, batch_of, highest
from otelprof.tables.process import Process
from otelprof.tables.run import Run

_MAX_PEAKS = 64
# A recorded step stands for the run if it reached this part of the peak that torch counted.
_LEAST_RECORDED = 0.9


def recorded(process: Process, with_failed: bool = True) -> dict[str, Peak]:
    """The highest on each device."""
    steps = (peak for each in process.steps.values() for peak in each.peaks)
    failed = (peak for each in process.incidents for peak in each.peaks if with_failed)
    return highest((*process.peaks, *steps, *failed))


def of_process(process: Process) -> list[Peak]:
    """torch counts every step, so what it has seen beyond the recorded ones has no known holder."""
    peaks, healthy = recorded(process), recorded(process, with_failed=False)
    for device, counted in process.device_memory.items():
        peak = peaks.get(device) or Peak(device=device, bytes=0, holders=[])
        if (more := counted.peak_bytes - peak.bytes) > 0:
            holders = sorted([*peak.holders, Holder("unknown", more)], key=lambda each: -each.bytes)
            peak = structs.replace(peak, bytes=counted.peak_bytes, holders=holders)
        usual = healthy.get(device)
        if usual and counted.capacity_bytes and _stands_for_run(usual, peak.bytes, process):
            scale = largest_scale(usual, counted.capacity_bytes)
            batch = scale and math.floor(scale * batch_of(usual.input_shape))
            peak = structs.replace(
                peak, largest_batch=batch if peak.input_shape == usual.input_shape else None
            )
        peaks[device] = peak
    return [structs.replace(each, rank=process.rank) for each in peaks.values() if each.bytes]


def _stands_for_run(usual: Peak, highest_bytes: int, process: Process) -> bool:
    """Nothing can be said of a larger batch if the job has needed much more, has run out, or is growing."""
    return (
        usual.bytes >= _LEAST_RECORDED * highest_bytes
        and not any(incident.memory for incident in process.incidents)
        and not any(found.subject == "device" for found in cached.found_by(memory_growth.find, process))
    )


def of_run(run: Run) -> list[Peak]:
    """Largest first."""
    peaks = (peak for process in run.processes for peak in of_process(process))
    largest = heapq.nlargest(_MAX_PEAKS, peaks, key=lambda peak: peak.bytes)
    return [structs.replace(peak, savings_bytes=savings(peak)) for peak in largest]


def largest_scale(peak: Peak, room: float) -> float | None:
    """How many times as large the batch could be. The peak may then come at another moment of the step."""
    scales = (
        (room - sum(point.bytes)) / point.scaling_bytes + 1 for point in peak.curve if point.scaling_bytes
    )
    least = min(scales, default=None)
    return max(least, 0) if least is not None and peak.input_shape else None


def savings(peak: Peak) -> dict[str, int]:
    """The most that each change could save. None takes the peak below what the step holds with any batch."""
    most = sum(max(peak.curve, key=lambda each: sum(each.bytes)).bytes) if peak.curve else 0
    room = most - max((sum(point.bytes) - point.scaling_bytes for point in peak.curve), default=0)
    own = [each for each in peak.holders if each.category in ("activations", "temporary")]
    trains = any(each.category == "gradients" for each in peak.holders) or peak.phase == "backward"
    if most < _LEAST_RECORDED * peak.bytes:
        return {}
    found = {
        # One layer at a time is computed again.
        "checkpointing": peak.layers_bytes - peak.one_layer_bytes if trains else 0,
        "narrower_type": sum(each.bytes for each in own if each.shape.endswith("] float")) // 2,
        "largest_line": next((each.bytes for each in own if each.site or each.library_site), 0),
    }
    return {change: min(size, room) for change, size in found.items() if min(size, room) > peak.bytes / 20}


def described(holder: Holder) -> str:
    site = holder.library_site or holder.site
    what = {"unknown": "earlier tensors", "temporary": "temporary tensors"}.get(
        holder.category, holder.category
    )
    shape = f", such as {holder.shape}" if holder.shape else ""
    return f"{format_bytes(holder.bytes)} of {what.replace('_', ' ')}" + (
        f" at {site}{shape}" if site else ""
    )


def advice_to_shrink(peak: Peak | None) -> str:
    """A sentence after a space, or nothing if no recorded step shows that a change would help."""
    found = savings(peak) if peak else {}
    names = {"checkpointing": "activation checkpointing", "narrower_type": "autocast to 16 bits"}
    saved = [
        f"{name} would save up to {format_bytes(found[key])}" for key, name in names.items() if key in found
    ]
    return f" Or keep the batch: {', and '.join(saved)}." if saved else ""
