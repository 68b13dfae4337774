"""What one rank sends, with the defaults and no slow step: the figures behind docs/sizing.md."""

import gzip
import os
import time
from unittest import mock

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import otelprof
from benchmarks import harness, workloads
from otelprof.export.otlp import http as otlp_http


def run(effort):
    traces, pushes = [], []

    def keep(transport, request):
        (pushes if b"otelprof_step_number" in request else traces).append(request)
        return 0

    workload = workloads.transformer()
    with (
        mock.patch.object(otlp_http.Transport, "send", keep),
        mock.patch("otelprof.runtime.launch.exporter_command", return_value=None),
        mock.patch.dict(os.environ, OTEL_METRICS_EXPORTER="prometheus,otlp"),
        # A busy machine would add slow steps, and their traces.
        otelprof.profile(slow_factor=1e6),
    ):
        harness.step_times(workload.step, 100, 0)
        traces.clear()
        start = time.monotonic()
        while time.monotonic() - start < max(240 * effort, 100):
            workload.step()
        seconds = time.monotonic() - start
        page = harness.scrape().encode()
    series = [line for line in page.splitlines() if not line.startswith(b"#")]
    requests = map(ExportTraceServiceRequest.FromString, traces)
    spans = [span for request in requests for span in request.resource_spans[0].scope_spans[0].spans]

    def sizes(payloads, per):
        return " / ".join(
            f"{sum(map(len, map(pack, payloads))) / per:,.0f}" for pack in (bytes, gzip.compress)
        )

    harness.show(
        f"One rank of the {workload.name}, over {seconds:.0f} s",
        ["", "plain / gzipped"],
        [
            ("series", f"{len(series)}"),
            ("  of ops", f"{sum(b'_sampled_op_' in line for line in series)}"),
            ("  of the histogram's buckets", f"{sum(b'_bucket' in line for line in series)}"),
            ("traces", f"{len({span.trace_id for span in spans})}"),
            ("spans a second", f"{len(spans) / seconds:.0f}"),
            ("bytes a span", sizes(traces, len(spans))),
            ("bytes a scrape", sizes([page], 1)),
            ("bytes a push", sizes(pushes[-1:], 1)),
        ],
    )
