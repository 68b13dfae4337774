"""What every destination of an encoded OTLP request looks like."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from google.protobuf.message import DecodeError
from opentelemetry import context
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otelprof import log

Signal = Literal["traces", "metrics"]


class Sink(Protocol):
    def send(self, request: bytes) -> int:
        """Make one attempt, and say how many items were rejected. Raises `Undelivered`."""

    def close(self) -> None: ...


class Undelivered(Exception):
    """`reason` is a metric label. `retry_after` is `None` if trying again cannot help."""

    def __init__(self, reason: str, detail: str, retry_after: float | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.retry_after = retry_after


@dataclass(frozen=True)
class Endpoint:
    # Safe to show.
    url: str
    connect: Callable[[], Sink]


def rejected_in(response: bytes) -> int:
    """The responses for traces and for metrics have one layout."""
    try:
        return max(ExportTraceServiceResponse.FromString(response).partial_success.rejected_spans, 0)
    except DecodeError:
        return 0


def stay_out_of_traces() -> None:
    """Keep the application's instrumentation from tracing this thread's requests."""
    context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))


@contextlib.contextmanager
def headers_kept_secret() -> Iterator[None]:
    """The SDK logs a header that it cannot parse, value and all."""

    def replace(record: logging.LogRecord) -> bool:
        log.say_once("headers", "a malformed entry of OTEL_EXPORTER_OTLP_HEADERS is ignored: use name=value")
        return False

    logger = logging.getLogger("opentelemetry.util.re")
    logger.addFilter(replace)
    try:
        yield
    finally:
        logger.removeFilter(replace)
