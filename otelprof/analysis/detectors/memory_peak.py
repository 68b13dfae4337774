"""`memory_peak`: a device is nearly full, or tensors of the step before hold much of the peak."""

from collections.abc import Iterator

from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import cached, memory, memory_growth, out_of_memory
from otelprof.analysis.wording import format_bytes
from otelprof.tables.memory import Peak
from otelprof.tables.process import Process

_NEARLY_FULL = 0.9
_LEAST_KEPT_SHARE, _LEAST_KEPT_BYTES = 0.2, 256 * 2**20


def find(process: Process) -> Iterator[Candidate]:
    peaks = {peak.device: peak for peak in memory.of_process(process)}
    if failed := process.failed_allocation:
        peak = peaks.get(failed.device)
        yield Candidate(
            kind="failed",
            title=f"An allocation of {format_bytes(failed.requested_bytes)} failed on "
            f"{failed.device}. Tensors held {format_bytes(failed.allocated_bytes)}, torch had "
            f"reserved {format_bytes(failed.reserved_bytes)}, and {format_bytes(failed.free_bytes)} "
            f"were free.{_mostly(peak)}",
            advice=out_of_memory.on_fragments(process)
            if out_of_memory.is_fragmented(failed)
            else f"Shrink what holds the most, as with a smaller batch.{memory.advice_to_shrink(peak)}",
            ends_run_in_ns=0,
        )
    # A job that has run out has a finding of its own, and so has one that leaks.
    if (
        failed
        or any(each.memory for each in process.incidents)
        or (peaks and cached.found_by(memory_growth.find, process))
    ):
        return
    for device, peak in peaks.items():
        capacity = process.device_memory[device].capacity_bytes if device in process.device_memory else 0
        kept = next((each for each in peak.holders if each.category == "unknown" and each.site), None)
        if (
            kept
            and kept.site
            and peak.step is not None
            and kept.bytes > max(_LEAST_KEPT_SHARE * peak.bytes, _LEAST_KEPT_BYTES)
        ):
            yield Candidate(
                kind="memory_peak",
                title=f"Tensors that an earlier step made at {kept.site} hold "
                f"{format_bytes(kept.bytes)} of the peak of {format_bytes(peak.bytes)} on {device}.",
                advice="Unless they are needed again, delete them with `del` before the next step.",
                subject=device,
                is_minor=True,
                site=kept.site,
            )
        elif (
            capacity
            and peak.bytes > _NEARLY_FULL * capacity
            and peak.scaling_bytes > capacity * (1 - _NEARLY_FULL)
        ):
            yield Candidate(
                kind="memory_peak",
                title=f"Tensors peak at {format_bytes(peak.bytes)} on {device}, which is "
                f"{peak.bytes / capacity:.0%} of it, so a slightly larger batch would fail.{_mostly(peak)}",
                advice=f"If batches vary, cap their size.{memory.advice_to_shrink(peak)}",
                subject=device,
                is_minor=True,
                site=next((each.site for each in peak.holders if each.site), None),
            )


def _mostly(peak: Peak | None) -> str:
    return f" The largest part is {memory.described(peak.holders[0])}." if peak and peak.holders else ""
