"""When the application's requests began and ended, by their spans."""

from typing import Any

from otelprof.core import context
from otelprof.core.context import SpanContext

_MAX_OPEN = 64


class Requests:
    """Nothing tells when a span ends, so a request's span is kept until a later step finds that it has.

    Any thread may call in. Each change of the table is one call, and so is atomic.
    """

    def __init__(self) -> None:
        self._open: dict[int, Any] = {}

    def with_times(self, parent: SpanContext) -> SpanContext:
        """`parent` is of the current span. Only a span that an SDK records has times."""
        span = context.current_span()
        if not isinstance(start := getattr(span, "start_time", None), int) or not 0 < start < 2**63:
            return parent
        ended_start, ended_end = self._take_ended()
        # A request's span is the first of its trace in this process.
        outer = getattr(span, "parent", None)
        if (outer is None or getattr(outer, "is_remote", False)) and span.is_recording():
            self._open[parent.span_id] = span
        return parent._replace(
            start_unix_ns=start, ended_start_unix_ns=ended_start, ended_end_unix_ns=ended_end
        )

    def _take_ended(self) -> tuple[int, int]:
        """The start and the end of one request. A full table also loses its oldest span."""
        spans = self._open.copy()
        if len(spans) >= _MAX_OPEN:
            self._open.pop(next(iter(spans)), None)
        for span_id, span in spans.items():
            end = getattr(span, "end_time", None)
            if isinstance(end, int) and self._open.pop(span_id, None) is not None and 0 < end < 2**63:
                return span.start_time, end
        return 0, 0
