"""A run's kept steps in the JSON trace format, which Perfetto and chrome://tracing open."""

import itertools
from collections.abc import Iterator
from typing import IO

import msgspec

from otelprof.ingest.stored import traces
from otelprof.tables.process import Process
from otelprof.tables.run import Run
from otelprof.views import tracks

# A request that was exported later may have begun earlier, and Perfetto drops times below zero.
_MARGIN_NS = 3600 * 10**9


def write(run: Run, out: IO[bytes]) -> None:
    """Times count from a base, because microseconds since 1970 leave a float no room for fractions."""
    processes = {tuple(each.tables.trace_files()): each for each in run.processes}
    starts = (step.start for files in processes for _, step in itertools.islice(traces.all_steps(files), 1))
    base = min(starts, default=0) - _MARGIN_NS
    out.write(b'{"displayTimeUnit":"ns","baseTimeNanoseconds":%d,"traceEvents":[\n' % base)
    # One process's ids must not be another's, though their hosts may have given them the same.
    ids = itertools.count(1)
    events = (event for each in processes.values() for event in _events(each, ids, base))
    for place, event in enumerate(events):
        out.write(b",\n" * bool(place) + msgspec.json.encode(event))
    out.write(b"\n]}\n")


def _events(process: Process, ids: Iterator[int], base: int) -> Iterator[dict[str, object]]:
    pid, who = next(ids), process
    yield {
        "ph": "M",
        "name": "process_name",
        "pid": pid,
        "args": {"name": f"rank {who.rank} ({who.host}:{who.pid})"},
    }
    threads: dict[tuple[tracks.Track, int], int] = {}
    busy_until: dict[int, int] = {}
    for trace_id, step in traces.all_steps(process.tables.trace_files()):
        placed = tracks.lay_out(step)
        step.attributes["trace_id"] = trace_id
        chosen: dict[tracks.Track, int] = {}
        for node, track, _ in placed:
            # Requests can overlap on one thread, and a viewer drops spans that overlap without nesting.
            for copy in itertools.count() if track not in chosen else ():
                if (track, copy) not in threads:
                    tid = threads[track, copy] = next(ids)
                    name = track.label + (f", overlapping {copy}" if copy else "")
                    yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
                if busy_until.get(threads[track, copy], 0) <= node.start:
                    chosen[track] = threads[track, copy]
                    break
            tid = chosen[track]
            busy_until[tid] = max(busy_until.get(tid, 0), node.end)
            yield {
                "ph": "X",
                "name": node.name,
                "cat": node.kind,
                "pid": pid,
                "tid": tid,
                "ts": (node.start - base) / 1000,
                "dur": (node.end - node.start) / 1000,
                "args": node.attributes,
            }
