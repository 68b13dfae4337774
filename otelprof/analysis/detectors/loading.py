"""What a `DataLoader`'s workers do while steps wait for them, and how many would keep up."""

import math
from collections.abc import Iterable

from otelprof.analysis import wording
from otelprof.tables.process import Process
from otelprof.tables.rows import Row, WorkerLine, grouped
from otelprof.tables.site import NO_SITE, Site

_LEAST_SAMPLES = 8


def in_workers(usual: Row) -> tuple[str, Site]:
    """A sentence on the function that takes most of their time, and its costliest line."""

    def samples(lines: Iterable[WorkerLine]) -> int:
        return sum(line.running + line.blocked for line in lines)

    if samples(usual.worker_lines) < _LEAST_SAMPLES:
        return "", NO_SITE
    lines = max(grouped(usual.worker_lines, lambda line: line.site.whole_function).values(), key=samples)
    top = max(lines, key=lambda line: line.running + line.blocked)
    computes = 2 * sum(line.running for line in lines) > samples(lines)
    calls = f", which calls {top.inner}" if top.inner and top.inner is not top.site else ""
    return (
        f" The DataLoader's workers spend {samples(lines) / samples(usual.worker_lines):.0%} of their time "
        f"{'computing' if computes else 'reading or waiting'} at {top.site}{calls}.",
        top.site,
    )


def advice(process: Process, usual: Row, waiting: float, rest: float) -> str:
    """`waiting` and `rest` are a step's time with and without data."""
    workers = process.loader_workers
    if workers is None or not process.cores:
        return wording.on_data(process)
    # While steps wait, every worker is busy all the time.
    needed = math.ceil((workers * (waiting + rest) if workers else waiting) / max(rest, 1))
    lines = usual.worker_lines
    samples = sum(each.running + each.blocked for each in lines)
    is_known = samples >= _LEAST_SAMPLES
    cores = needed * (sum(each.running for each in lines) / samples if is_known else 1)
    # The step's own thread needs one.
    free = max(math.floor(process.cores) - 1, 0)
    if is_known and round(cores) > free:
        more = f" Until then, raise num_workers from {workers} to {free}." if free > workers else ""
        return (
            f"Make samples cheaper to load, or add cores: {needed} workers would keep up, but they need "
            f"{round(cores)} cores, and there {'is' if free == 1 else 'are'} {free} to spare.{more}"
        )
    room = (
        "There are cores for them."
        if round(cores) <= free
        else "If loading computes, each needs a core, and there "
        f"{'is' if free == 1 else 'are'} {free} to spare."
    )
    if not workers:
        return f"The DataLoader has no workers: give it {needed} with num_workers. {room}"
    return f"Raise the DataLoader's num_workers from {workers} to {needed}. {room}"
