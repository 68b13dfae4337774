"""The same metrics pushed over OTLP, under the same names, so that one set of rules serves both."""

import threading
import time
from collections.abc import Callable, Iterable

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp
from prometheus_client import ProcessCollector

from otelprof import log
from otelprof.cost import Charge, Meter
from otelprof.export import metrics
from otelprof.export.destination import warn_undelivered
from otelprof.export.envelope import SCOPE, Envelope
from otelprof.export.transport import Endpoint, Undelivered, stay_out_of_traces
from otelprof.report import Ledger, Report

_CUMULATIVE = otlp.AGGREGATION_TEMPORALITY_CUMULATIVE


class Pusher:
    """Totals are cumulative, so a push that fails is not repeated: the next one makes up for it."""

    def __init__(
        self,
        endpoint: Endpoint,
        seconds: float,
        report: Callable[[], Report | None],
        envelope: Envelope,
        ledger: Ledger,
        charge: Charge,
    ) -> None:
        self.envelope = envelope
        self._url = endpoint.url
        self._sink = endpoint.connect()
        self._seconds = seconds
        self._report = report
        self._ledger = ledger
        self._charge = charge
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="otelprof-push", daemon=True)
        self._thread.start()

    def close(self, deadline: float) -> None:
        self._stopping.set()
        self._thread.join(deadline - time.monotonic())

    def _run(self) -> None:
        with log.contained("pushing metrics"):
            stay_out_of_traces()
            last, meter = False, Meter(self._charge)
            while not last:
                last = self._stopping.wait(self._seconds)
                if report := self._report():
                    self._push(report)
                if not self._stopping.is_set():
                    meter.settle()
            self._sink.close()

    def _push(self, report: Report) -> None:
        scope = otlp.ScopeMetrics(scope=SCOPE, metrics=_Encoder(report).metrics())
        resource = otlp.ResourceMetrics(resource=self.envelope.resource, scope_metrics=[scope])
        try:
            rejected = self._sink.send(
                ExportMetricsServiceRequest(resource_metrics=[resource]).SerializeToString()
            )
            self._ledger.add_dropped("metric_points", "rejected", rejected)
        except Undelivered as failure:
            self._ledger.add_dropped("metric_pushes", failure.reason)
            warn_undelivered(self._url, failure)


class _Encoder:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._start = report.identity.start_unix_ns
        self._now = time.time_ns()

    def metrics(self) -> list[otlp.Metric]:
        found = [self._step_durations()]
        for metric in metrics.METRICS:
            samples = [
                (zip(metric.labels, labels, strict=True), v) for labels, v in metric.samples(self._report)
            ]
            found.append(self._numbers(metric.name, metric.help, metric.kind, samples))
        for family in ProcessCollector(registry=None).collect():
            (sample,) = family.samples
            found.append(self._numbers(sample.name, family.documentation, family.type, [((), sample.value)]))
        return [metric for metric in found if metric is not None]

    def _attributes(self, labels: Iterable[tuple[str, str]]) -> list[KeyValue]:
        pairs = (("rank", str(self._report.identity.rank)), *labels)
        return [KeyValue(key=key, value=AnyValue(string_value=value)) for key, value in pairs]

    def _numbers(
        self, name: str, help: str, kind: str, samples: Iterable[tuple[Iterable[tuple[str, str]], float]]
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

    def _step_durations(self) -> otlp.Metric | None:
        points = [
            otlp.HistogramDataPoint(
                attributes=self._attributes([("step_name", histogram.step_name)]),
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
            for histogram in metrics.step_durations(self._report)
        ]
        histogram = otlp.Histogram(data_points=points, aggregation_temporality=_CUMULATIVE)
        metric = otlp.Metric(
            name=metrics.STEP_DURATION, description=metrics.STEP_DURATION_HELP, histogram=histogram
        )
        return metric if points else None
