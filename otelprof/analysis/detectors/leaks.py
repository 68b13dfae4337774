"""What keeps the memory that a process gains from step to step, and what to do about it."""

from collections.abc import Sequence
from typing import NamedTuple

from otelprof.tables.memory import Kept
from otelprof.tables.process import Process
from otelprof.tables.rows import Row
from otelprof.tables.site import Site

# Recorded tensors explain a growth if they are at least this part of it.
_LEAST_KEPT_SHARE = 1 / 3


class Cause(NamedTuple):
    # A clause that follows a colon, or nothing.
    text: str
    advice: str
    site: Site | None = None
    # A buffer with a limit looks the same until it is full.
    may_be_buffer: bool = False
    # The memory was allocated before, and becomes resident as it is first written.
    is_filling: bool = False


def cause_of(process: Process, rows: Sequence[Row], on_host: bool, per_step: float) -> Cause:
    """`rows` are those of the steps in which memory grew by `per_step` bytes each, oldest first."""
    grown = per_step * max(rows[-1].position - rows[0].position, 1)
    if on_host and 2 * (rows[-1].children_bytes - rows[0].children_bytes) > grown:
        return _in_children(process)
    # Start-up and the steps before the onset count too, since few steps are deep.
    measured = process.tables.ranges(rows[0].name).rows[::-1]
    records = (row.kept for row in measured if row.kept)
    kept = next((record for record in records if _explains(record, on_host, per_step)), None)
    sums_at = next((row.sums_graphs_at for row in measured if row.sums_graphs_at), None)
    if sums_at and (kept.has_graph if kept else on_host):
        return Cause(
            f"the sum at {sums_at} keeps the autograd graph of every step",
            "Add the value's detach() or item() to that sum.",
            sums_at,
        )
    if kept:
        return _of_tensors(kept, on_host)
    if not on_host:
        return Cause("", "Look for tensors that outlive their step, as in a list or a cache with no limit.")
    if (since := process.profiled_since) is not None and since <= rows[-1].last_number:
        return Cause(
            f"torch.profiler has been recording since step {since}, and keeps every event",
            "Stop torch.profiler, or give it a schedule that records only a few steps.",
        )
    if _is_filling(rows):
        return Cause(
            "memory that was allocated earlier is being filled, as a preallocated buffer is",
            "Allocate a smaller buffer, or give the job memory for all of it.",
            may_be_buffer=True,
            is_filling=True,
        )
    return Cause(
        "",
        "Look for a list, a dict or a cache that gains an entry in each step, and give it a limit that fits.",
        may_be_buffer=True,
    )


def _explains(kept: Kept, on_host: bool, per_step: float) -> bool:
    is_there = not kept.device or (kept.device == "cpu") == on_host
    return is_there and (kept.total_bytes or kept.bytes) > _LEAST_KEPT_SHARE * per_step


def _of_tensors(kept: Kept, on_host: bool) -> Cause:
    text = f"tensors from {kept.library_site or kept.site} are kept"
    if kept.has_graph:
        return Cause(
            f"{text} with their autograd graph",
            "Use detach() or item() on the loss or the output that outlives its step.",
            kept.site,
        )
    advice = "Give the list or the cache that holds them a limit that fits"
    return Cause(text, f"{advice}." if on_host else f"{advice}, or move them to the host.", kept.site, True)


def _in_children(process: Process) -> Cause:
    if not process.loader_workers:
        return Cause("most of that is in child processes", "Look for what those keep from task to task.")
    return Cause(
        "most of that is in child processes, such as a DataLoader's workers",
        "A forked worker copies each Python object that it reads. Keep the dataset in NumPy arrays, "
        "tensors or Arrow, and cap any cache in it.",
    )


def _is_filling(rows: Sequence[Row]) -> bool:
    """A leak allocates what it gains. Taking the least of several rows leaves out temporary memory."""
    part = max(len(rows) // 4, 1)
    early, late = rows[:part], rows[-part:]
    if not all(row.mapped_bytes for row in (*early, *late)):
        return False
    resident = min(row.resident_bytes for row in late) - min(row.resident_bytes for row in early)
    mapped = min(row.mapped_bytes for row in late) - min(row.mapped_bytes for row in early)
    return 2 * mapped < resident
