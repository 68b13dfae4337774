"""The same metrics pushed over OTLP, under the same names, so that one set of rules serves both."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

from otelprof.core import log
from otelprof.core.settings import Endpoint
from otelprof.export import metrics
from otelprof.export.metrics import Histogram
from otelprof.export.otlp import deltas
from otelprof.export.otlp.destination import jittered, warn_undelivered
from otelprof.export.otlp.envelope import SCOPE, Envelope
from otelprof.export.otlp.transport import Undelivered, connect, out_of_traces
from otelprof.export.prometheus.collector import process_metrics
from otelprof.export.report import ExportCounts, Report

_CUMULATIVE = otlp.AGGREGATION_TEMPORALITY_CUMULATIVE
_RETRY_SECONDS = 0.25
# A job that is stopping waits for these.
_TRIES_AT_A_STOP = 3


class Pusher:
    """Each push covers what has not been delivered yet, so only the last one is repeated if it fails."""

    def __init__(
        self,
        endpoint: Endpoint,
        seconds: float,
        report: Callable[[], Report],
        envelope: Envelope,
        counts: ExportCounts,
    ) -> None:
        self._envelope = envelope
        self._url = endpoint.shown
        self._sink = connect(endpoint)
        self._seconds = seconds
        self._report = report
        self._counts = counts
        self._sends_deltas = endpoint.sends_deltas
        # What an earlier exporter of this process has counted must not be sent again.
        self._delivered = _Encoder(report()).metrics() if counts.is_resumed and self._sends_deltas else []
        # Two pushes at once would send the same deltas.
        self._one_at_a_time = threading.Lock() if self._sends_deltas else contextlib.nullcontext()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otelprof-push", daemon=True)
        self._thread.start()

    def close(self, deadline: float, persist: bool) -> None:
        """The last push has its own thread, because an earlier one may still be waiting for an answer."""
        self._stopping.set()
        self._thread.join(_RETRY_SECONDS)
        last = threading.Thread(
            target=self._push_last, args=(deadline, persist), name="otelprof-push", daemon=True
        )
        last.start()
        last.join(deadline - time.monotonic())

    def _run(self) -> None:
        while not self._stopping.wait(self._seconds):
            with log.contained("this push of metrics"):
                self._count(self._push())

    def _push_last(self, deadline: float, persist: bool) -> None:
        with log.contained("this push of metrics"), contextlib.closing(self._sink):
            for tries in itertools.count(1):
                failure = self._push()
                if (
                    failure is None
                    or failure.retry_after is None
                    or (tries == _TRIES_AT_A_STOP and not persist)
                ):
                    break
                pause = max(failure.retry_after, jittered(_RETRY_SECONDS))
                if time.monotonic() + 2 * pause > deadline:
                    break
                time.sleep(pause)
            self._count(failure)

    def _count(self, failure: Undelivered | None) -> None:
        if failure:
            self._counts.add_dropped("metric_pushes", failure.reason)
            warn_undelivered(self._url, failure)

    def _push(self) -> Undelivered | None:
        with self._one_at_a_time:
            totals = _Encoder(self._report()).metrics()
            failure = self._send(deltas.since(self._delivered, totals) if self._sends_deltas else totals)
            if self._sends_deltas and failure is None:
                # A metric that this push left out keeps its base, or its next delta would be its whole total.
                self._delivered = list({metric.name: metric for metric in self._delivered + totals}.values())
            return failure

    def _send(self, encoded: list[otlp.Metric]) -> Undelivered | None:
        scope = otlp.ScopeMetrics(scope=SCOPE, metrics=encoded)
        resource = otlp.ResourceMetrics(resource=self._envelope.metrics_resource, scope_metrics=[scope])
        try:
            with out_of_traces():
                rejected = self._sink.send(
                    ExportMetricsServiceRequest(resource_metrics=[resource]).SerializeToString()
                )
        except Undelivered as failure:
            return failure
        self._counts.add_dropped("metric_points", "rejected", rejected)
        return None


class _Encoder:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._start = report.identity.start_unix_ns
        self._now = time.time_ns()

    def metrics(self) -> list[otlp.Metric]:
        found = metrics.encode_each(metrics.HISTOGRAMS, self._histogram)
        found += metrics.encode_each(
            metrics.METRICS,
            lambda metric: self._numbers(metric.name, metric.help, metric.kind, metric.points(self._report)),
        )
        for family in process_metrics(self._report):
            (sample,) = family.samples
            found.append(self._numbers(sample.name, family.documentation, family.type, [({}, sample.value)]))
        return [metric for metric in found if metric is not None]

    def _attributes(self, labels: dict[str, str]) -> list[KeyValue]:
        pairs = (("rank", str(self._report.identity.rank)), *labels.items())
        return [KeyValue(key=key, value=AnyValue(string_value=value)) for key, value in pairs]

    def _numbers(
        self, name: str, help: str, kind: str, samples: Iterable[tuple[dict[str, str], float]]
    ) -> otlp.Metric | None:
        points = [
            otlp.NumberDataPoint(
                attributes=self._attributes(labels),
                start_time_unix_nano=self._start,
                time_unix_nano=self._now,
                as_double=value,
            )
            for labels, value in samples
        ]
        if not points:
            return None
        if kind == "gauge":
            return otlp.Metric(name=name, description=help, gauge=otlp.Gauge(data_points=points))
        total = otlp.Sum(data_points=points, aggregation_temporality=_CUMULATIVE, is_monotonic=True)
        return otlp.Metric(name=name, description=help, sum=total)

    def _histogram(self, metric: Histogram) -> otlp.Metric | None:
        points = [
            otlp.HistogramDataPoint(
                attributes=self._attributes({"step_name": histogram.step_name}),
                start_time_unix_nano=self._start,
                time_unix_nano=self._now,
                count=sum(histogram.counts),
                sum=histogram.sum_seconds,
                bucket_counts=histogram.counts,
                explicit_bounds=metrics.BUCKET_SECONDS,
                exemplars=[
                    otlp.Exemplar(
                        time_unix_nano=each.unix_ns,
                        as_double=each.duration_ns / 1e9,
                        trace_id=each.trace_id.to_bytes(16, "big"),
                    )
                    for each in histogram.exemplars.values()
                ],
            )
            for histogram in metric.series(self._report)
        ]
        histogram = otlp.Histogram(data_points=points, aggregation_temporality=_CUMULATIVE)
        return otlp.Metric(name=metric.name, description=metric.help, histogram=histogram) if points else None
