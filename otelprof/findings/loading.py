"""What a `DataLoader`'s workers do while steps wait for them, and how many would keep up."""

import math

from otelprof.findings import wording
from otelprof.model.rows import total
from otelprof.model.run import Process
from otelprof.model.site import function_of, shown
from otelprof.model.totals import UsualSteps

_LEAST_SAMPLES = 8


def in_workers(usual: UsualSteps) -> tuple[str, str | None]:
    """A sentence on the function that takes most of their time, and its costliest line."""
    lines = usual.worker_lines
    counts = total({site: each.running + each.blocked} for site, each in lines.items())
    if (samples := sum(counts.values())) < _LEAST_SAMPLES:
        return "", None
    function, count = next(iter(total({function_of(site): n} for site, n in counts.items()).items()))
    own = [site for site in counts if function_of(site) == function]
    computes = 2 * sum(lines[site].running for site in own) > count
    inner = lines[own[0]].inner
    return (
        f" The DataLoader's workers spend {count / samples:.0%} of their time "
        f"{'computing' if computes else 'reading or waiting'} at "
        f"{shown(own[0])}{f', which calls {shown(inner)}' if inner not in ('', own[0]) else ''}.",
        own[0],
    )


def advice(process: Process, usual: UsualSteps, waiting: float, rest: float) -> str:
    """`waiting` and `rest` are a step's time with and without data."""
    workers = process.loader_workers
    if workers is None or not process.cores:
        return wording.on_data(process)
    # While steps wait, every worker is busy all the time.
    needed = math.ceil((workers * (waiting + rest) if workers else waiting) / max(rest, 1))
    lines = usual.worker_lines.values()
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
