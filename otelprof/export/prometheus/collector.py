"""The metrics as prometheus-client sees them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from otelprof.core import log
from otelprof.export import metrics
from otelprof.export.report import Report

_BOUNDS = [*map(floatToGoString, metrics.BUCKET_SECONDS), "+Inf"]


class MetricsCollector(Collector):
    """An application's own registry has the `process_*` series already."""

    def __init__(self, report: Callable[[], Report | None], has_own_registry: bool = False) -> None:
        self._report = report
        self._has_own_registry = has_own_registry

    def collect(self) -> Iterator[Metric]:
        report = None
        # With no report, otelprof's own endpoint fails the scrape, so that Prometheus shows it as down.
        with contextlib.nullcontext() if self._has_own_registry else log.contained("otelprof.collector()"):
            report = self._report()
        if report is None:
            return
        rank = str(report.identity.rank)
        yield from metrics.encode_each(metrics.HISTOGRAMS, lambda metric: _histogram(metric, report, rank))
        yield from metrics.encode_each(metrics.METRICS, lambda metric: _numbers(metric, report, rank))
        for standard in process_metrics(report) if self._has_own_registry else ():
            standard.samples = [sample._replace(labels={"rank": rank}) for sample in standard.samples]
            yield standard


def process_metrics(report: Report) -> list[Metric]:
    """Of the job, and not of its exporter. There are none once it has gone."""
    families: list[Metric] = []
    with log.contained("reading the process_* metrics"):
        families += ProcessCollector(pid=lambda: report.identity.pid, registry=None).collect()
    return families


def _numbers(metric: metrics.Metric, report: Report, rank: str) -> Metric:
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(metric.name, metric.help, labels=("rank", *metric.labels))
    for labels, value in metric.points(report):
        family.add_metric((rank, *labels.values()), value)
    return family


def _histogram(metric: metrics.Histogram, report: Report, rank: str) -> Metric:
    family = HistogramMetricFamily(metric.name, metric.help, labels=("rank", "step_name"))
    for histogram in metric.series(report):
        exemplars = {
            bucket: Exemplar(
                {"trace_id": f"{each.trace_id:032x}"}, each.duration_ns / 1e9, each.unix_ns / 1e9
            )
            for bucket, each in histogram.exemplars.items()
        }
        buckets = [
            (_BOUNDS[bucket], count, exemplars[bucket]) if bucket in exemplars else (_BOUNDS[bucket], count)
            for bucket, count in enumerate(itertools.accumulate(histogram.counts))
        ]
        family.add_metric((rank, histogram.step_name), buckets, histogram.sum_seconds)
    return family
