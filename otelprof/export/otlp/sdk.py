"""Any SDK `SpanExporter`. It needs a Python object a span, so it is by far the slowest way out."""

from collections.abc import Iterable
from typing import Any

from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK, Span, Status
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otelprof.export.otlp.transport import Undelivered

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class SdkSink:
    def __init__(self, exporter: SpanExporter, owned: bool) -> None:
        self._exporter = exporter
        self._owned = owned

    def send(self, request: bytes) -> int:
        (resource_spans,) = ExportTraceServiceRequest.FromString(request).resource_spans
        (scope_spans,) = resource_spans.scope_spans
        resource = Resource(_attributes(resource_spans.resource.attributes))
        scope = InstrumentationScope(scope_spans.scope.name, scope_spans.scope.version)
        spans = [_readable(span, resource, scope) for span in scope_spans.spans]
        if self._exporter.export(spans) is SpanExportResult.FAILURE:
            raise Undelivered("refused", "it reported a failure")
        return 0

    def close(self) -> None:
        if self._owned:
            self._exporter.shutdown()


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return tuple(map(_value, value.array_value.values))
    return getattr(value, kind) if kind else None


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _context(trace_id: bytes, span_id: bytes, remote: bool = False) -> trace.SpanContext:
    return trace.SpanContext(
        int.from_bytes(trace_id, "big"), int.from_bytes(span_id, "big"), remote, _SAMPLED
    )


def _readable(span: Span, resource: Resource, scope: InstrumentationScope) -> ReadableSpan:
    remote = bool(span.flags & SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK)
    failed = span.status.code == Status.STATUS_CODE_ERROR
    return ReadableSpan(
        name=span.name,
        context=_context(span.trace_id, span.span_id),
        parent=_context(span.trace_id, span.parent_span_id, remote) if span.parent_span_id else None,
        resource=resource,
        attributes=_attributes(span.attributes),
        events=[Event(e.name, _attributes(e.attributes), e.time_unix_nano) for e in span.events],
        links=[trace.Link(_context(link.trace_id, link.span_id)) for link in span.links],
        status=trace.Status(trace.StatusCode.ERROR, span.status.message) if failed else trace.Status(),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=scope,
    )
