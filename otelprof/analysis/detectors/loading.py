"""The line at which batches are made while steps wait for them, in the step's thread or in workers."""

from collections.abc import Iterable

from otelprof.analysis import edits, workers
from otelprof.tables.incidents import Incident, StuckWorker
from otelprof.tables.process import Process
from otelprof.tables.rows import Line, Row, WorkerLine, grouped
from otelprof.tables.site import NO_SITE, Site

# Fewer samples than this time stands for could be chance.
LEAST_SAMPLED_NS = 150_000_000
_SHOWN_FRAMES = 4


def where(process: Process, usual: Row) -> tuple[str, Site]:
    """Sentences on what the wait for data goes into, and the line to look at."""
    text, site = _in_workers(usual) if process.loader_workers else _in_own_thread(process, usual)
    loader, dataset = process.built.get("loader"), process.built.get("dataset")
    built_at = edits.edit_for(process, "workers").site
    if not site and dataset and dataset.site and not dataset.library:
        return f" Samples are made at {dataset.site}.", dataset.site
    if loader and built_at and (not site or site.is_installed):
        is_trainers = loader.library and loader.library == edits.framework(process)
        text += f" The {'trainer' if is_trainers else 'loader'} is built at {built_at.place()}."
        site = site or built_at
    return text, site


def _calls(line: Line | WorkerLine) -> str:
    return f", which calls {line.inner}" if line.inner and line.inner is not line.site else ""


def _in_own_thread(process: Process, usual: Row) -> tuple[str, Site]:
    lines = [line for line in usual.lines if line.phase == "data" and not line.thread]
    sampled = sum(line.time_ns for line in lines)
    if process.loader_workers is not None:
        # The loop only asks its loader for a batch, and has nothing to edit.
        loops = {site.whole_function for site in edits.lines_that_train(usual)}
        lines = [
            line
            for line in lines
            if line.site.is_installed
            or not (line.site.whole_function in loops or edits.only_asks_for_a_batch(line))
        ]
    functions = grouped(lines, lambda line: line.site.whole_function).values()
    costliest = max(functions, key=lambda own: sum(line.time_ns for line in own), default=[])
    if (time := sum(line.time_ns for line in costliest)) < LEAST_SAMPLED_NS:
        return "", NO_SITE
    top = max(costliest, key=lambda line: line.time_ns)
    return f" Of that, {time / sampled:.0%} is at {top.site}{_calls(top)}.", top.site


def _in_workers(usual: Row) -> tuple[str, Site]:
    def samples(lines: Iterable[WorkerLine]) -> int:
        return sum(line.running + line.blocked for line in lines)

    if samples(usual.worker_lines) < workers.LEAST_SAMPLES:
        return "", NO_SITE
    lines = max(grouped(usual.worker_lines, lambda line: line.site.whole_function).values(), key=samples)
    top = max(lines, key=lambda line: line.running + line.blocked)
    computes = 2 * sum(line.running for line in lines) > samples(lines)
    return (
        f" The DataLoader's workers spend {samples(lines) / samples(usual.worker_lines):.0%} of their time "
        f"{'computing' if computes else 'reading or waiting'} at {top.site}{_calls(top)}.",
        top.site,
    )


def at_stall(stall: Incident) -> tuple[str, str]:
    """Sentences with the stacks of the workers that a stalled step waited for, and the advice."""
    first = stall.workers[0]
    if first.is_running:
        advice = "Look for a loop there that does not end, or for a sample that is very large."
    else:
        advice = "If that line reads a file or a socket, give it a timeout."
        if first.is_forked:
            advice += (
                " If it takes a lock, another thread may have held that as the worker was forked. Start "
                'workers with multiprocessing_context="forkserver" or "spawn".'
            )
    stacks = "".join(_stack_of(worker, worker is first) for worker in stall.workers)
    return stacks, f"{advice} The trace has the stack of each busy worker."


def _stack_of(worker: StuckWorker, is_first: bool) -> str:
    frames = [frame for frame in worker.frames if not frame.file.endswith("/data/_utils/fetch.py")]
    # The innermost frame says what it waits in, and those from its site outwards how it came there.
    from_site = frames[frames.index(worker.site) :] if worker.site in frames else [worker.site]
    shown = dict.fromkeys([*frames[:1], *from_site[:_SHOWN_FRAMES]])
    # The stall's own explanation has the site of the first worker.
    if len(shown) == 1 and is_first:
        return ""
    state = "running" if worker.is_running else "blocked"
    return f" A worker was {state} at {', called from '.join(map(str, shown))}."
