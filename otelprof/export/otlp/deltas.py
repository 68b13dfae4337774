"""Turns cumulative metrics into deltas, for backends that take nothing else."""

from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp


def since(earlier: Sequence[otlp.Metric], metrics: Sequence[otlp.Metric]) -> list[otlp.Metric]:
    known = dict(_points(earlier))
    deltas = [otlp.Metric.FromString(each.SerializeToString()) for each in metrics]
    for metric in deltas:
        if not metric.HasField("gauge"):
            _data_of(metric).aggregation_temporality = otlp.AGGREGATION_TEMPORALITY_DELTA
    for key, point in _points(deltas):
        if key in known:
            _subtract(known[key], point)
    return deltas


def _data_of(metric: otlp.Metric) -> Any:
    return metric.histogram if metric.HasField("histogram") else metric.sum


def _points(metrics: Sequence[otlp.Metric]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for metric in metrics:
        for point in _data_of(metric).data_points:
            yield (metric.name, *(each.value.string_value for each in point.attributes)), point


def _subtract(earlier: Any, point: Any) -> None:
    """A series shrinks only when it loses part of itself to a label of its own. That is no new work."""
    point.start_time_unix_nano = earlier.time_unix_nano
    if isinstance(point, otlp.NumberDataPoint):
        point.as_double = max(point.as_double - earlier.as_double, 0)
        return
    counts = zip(point.bucket_counts, earlier.bucket_counts, strict=True)
    point.bucket_counts[:] = [max(now - then, 0) for now, then in counts]
    point.count, point.sum = sum(point.bucket_counts), max(point.sum - earlier.sum, 0)
    for exemplar in earlier.exemplars:
        if exemplar in point.exemplars:
            point.exemplars.remove(exemplar)
