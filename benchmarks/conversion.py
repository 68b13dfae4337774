"""From recorded events to OTLP bytes, on one core."""

import statistics
import time
from pathlib import Path

import torch
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks import harness, workloads


def _drain_cpu_time():
    tasks = Path("/proc/self/task").iterdir()
    drain = next(task for task in tasks if (task / "comm").read_text() == "otelprof-drain\n")
    return int((drain / "schedstat").read_text().split()[0])


def native(workload, ops, steps=200):
    """All of the drain thread's time: reading rings, trees, totals, detection and encoding."""
    with harness.recording_alone(level="ops", keep="all", max_spans=0):
        harness.step_times(workload.step, 10, 0)
        time.sleep(0.03)
        before = _drain_cpu_time()
        harness.step_times(workload.step, steps, 0)
        time.sleep(0.03)
        return (_drain_cpu_time() - before) / (steps * ops)


def through_the_sdk(workload, steps=2):
    """The same spans with the same attributes, from `torch.profiler`'s events."""
    with torch.profiler.profile() as profiler:
        harness.step_times(workload.step, steps, 0)
    finished = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(finished))
    tracer = provider.get_tracer("benchmark")
    start = time.thread_time_ns()
    spans = {}
    for event in profiler.events():
        attributes = {
            "otelprof.kind": "op",
            "otelprof.self_time_ns": int(event.self_cpu_time_total * 1000),
            "thread.id": event.thread,
        }
        parent = trace.set_span_in_context(spans.get(id(event.cpu_parent), trace.INVALID_SPAN))
        span = tracer.start_span(
            event.name, parent, attributes=attributes, start_time=int(event.time_range.start * 1000)
        )
        span.end(int(event.time_range.end * 1000))
        spans[id(event)] = span
    encode_spans(finished.get_finished_spans()).SerializeToString()
    return (time.thread_time_ns() - start) / len(spans)


def run(effort):
    workload = workloads.launch_bound()
    ops = workload.count_ops()
    contenders = {"otelprof": lambda: native(workload, ops), "SDK": lambda: through_the_sdk(workload)}
    times = harness.take_turns(contenders, max(round(11 * effort), 3))
    ours, theirs = (statistics.median(times[name]) for name in contenders)
    ratio = statistics.median(sdk / own for own, sdk in zip(*times.values(), strict=True))
    harness.show(
        "Events to OTLP bytes, CPU time an event",
        ["otelprof", "prof.events(), SDK spans, SDK encoder", "ratio", "target"],
        [(f"{ours:.0f} ns", f"{theirs:,.0f} ns", f"{ratio:.0f}", harness.against(ratio, 200, at_most=False))],
    )
