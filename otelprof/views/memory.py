"""The section of a summary that says what the peak of memory is made of."""

from otelprof._native import format_bytes
from otelprof.analysis.summary.schema import Summary
from otelprof.tables.memory import Peak, batch_of
from otelprof.tables.rows import total
from otelprof.views.costs import short_module
from otelprof.views.terminal import Terminal, duration

_ROWS = 6
# The curve of a recorded step reaches at least this part of its peak.
_SAME_PEAK = 0.98
_CHANGES = {
    "checkpointing": "activation checkpointing",
    "narrower_type": "activations in 16 bits",
    "largest_line": "freeing the largest line's tensors",
}


class MemoryScreen(Terminal):
    def _peak(self, summary: Summary) -> None:
        """A device's matters more than the host's, however small it is."""
        if not (
            peak := max(summary.peaks, key=lambda each: (each.device != "cpu", each.bytes), default=None)
        ):
            return
        rank = f" of rank {peak.rank}" if summary.world_size > 1 else ""
        self.heading(f"Tensors peaked at {format_bytes(peak.bytes)} on {peak.device}{rank}{_when(peak)}")
        sizes = total({each.category: each.bytes} for each in peak.holders)
        self.indented(
            "   ".join(f"{name.replace('_', ' ')} {format_bytes(size)}" for name, size in sizes.items()),
            by=2,
            style="",
        )
        self.table(
            {"line": False, "holds": True, "category": False, "from": False, "largest": False},
            [
                (
                    str(each.library_site or each.site or ""),
                    format_bytes(each.bytes),
                    each.category,
                    " in ".join(filter(None, (each.op.removeprefix("aten::"), short_module(each.module)))),
                    each.shape.replace(", ", ",").replace("c10::", ""),
                )
                for each in peak.holders
                if (each.site or each.library_site or each.op) and each.bytes >= peak.bytes / 100
            ][:_ROWS],
        )
        notes = []
        if peak.scaling_bytes and peak.input_shape:
            notes.append(
                f"{format_bytes(peak.scaling_bytes)} of it grows with the batch, which is "
                f"{batch_of(peak.input_shape):,}."
            )
        if peak.largest_batch:
            notes.append(f"At most a batch of {peak.largest_batch:,} would fit.")
        if saved := [
            f"{format_bytes(size)} by {_CHANGES[change]}" for change, size in peak.savings_bytes.items()
        ]:
            notes.append(f"It would fall by up to {', or '.join(saved)}.")
        if notes:
            self.indented(" ".join(notes), by=2, style="")


def _when(peak: Peak) -> str:
    # With no op, its allocations were not seen.
    if peak.step is None or not peak.op:
        return ""
    phase = f", in {peak.phase}" if peak.phase != "other" else ""
    recorded = max((sum(point.bytes) for point in peak.curve), default=peak.bytes)
    if recorded < _SAME_PEAK * peak.bytes:
        return f", in a step that was not recorded. Step {peak.step} reached {format_bytes(recorded)}"
    return f", {duration(peak.offset_ns)} into step {peak.step}{phase}"
