"""Which request a thread or task works for: the application's span, and the marked steps around it.

The job never imports OpenTelemetry for otelprof's sake.
"""

import contextvars
import re
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from otelprof import _native


class SpanContext(NamedTuple):
    trace_id: int
    span_id: int
    sampled: bool
    remote: bool
    # See `SpanContext` in `native/record/events.h`.
    start_unix_ns: int = 0
    ended_start_unix_ns: int = 0
    ended_end_unix_ns: int = 0


class _ThisThread(threading.local):
    # Gives the span of the request that has handed work to this thread.
    handed_span: Callable[[], SpanContext | None] | None = None
    # Its calls of a model are part of other work, such as an engine's warm-up, and so are no steps.
    only_helps = False


this_thread = _ThisThread()
# The steps that this thread or task is inside, innermost last. The references are weak, so that a step whose
# object is dropped still ends.
_inside: "contextvars.ContextVar[tuple[weakref.ref[_native.MarkedStep], ...]]" = contextvars.ContextVar(
    "otelprof.step", default=()
)


# Its result is true if so.
is_inside_a_step = _inside.get


def marked_steps() -> list[_native.MarkedStep]:
    return [each for reference in _inside.get() if (each := reference()) is not None and each.id]


def marked_step() -> int:
    """The id of the innermost, or 0."""
    inside = marked_steps() if _inside.get() else None
    return inside[-1].id if inside else 0


def note_inside(step: _native.MarkedStep, is_inside: bool) -> None:
    others = [each for each in marked_steps() if each is not step]
    _inside.set(tuple(map(weakref.ref, [*others, step] if is_inside else others)))


def current_span() -> Any:
    # The module may be missing, or half imported by another thread.
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    return get_current_span() if get_current_span else None


def current() -> SpanContext | None:
    handed = this_thread.handed_span
    return _context_of(current_span()) or (handed() if handed else None)


def for_another_thread() -> Callable[[], SpanContext | None] | None:
    """Gives the current span for as long as it is open. A thread can outlive the request that started it."""
    span = current_span()
    if (context := _context_of(span)) is None:
        return this_thread.handed_span
    return lambda: context if span.is_recording() else None


def _context_of(application_span: Any) -> SpanContext | None:
    span = application_span.get_span_context() if application_span is not None else None
    # Each of these is a property, and this runs for every call of a model.
    if span is None or not (isinstance(trace_id := span.trace_id, int) and 0 < trace_id < 2**128):
        return None
    if not (isinstance(span_id := span.span_id, int) and 0 < span_id < 2**64):
        return None
    return SpanContext(trace_id, span_id, bool(span.trace_flags & 1), bool(span.is_remote))


def service_name() -> str:
    """Of the current span. It is empty if the application has no SDK."""
    trace = sys.modules.get("opentelemetry.trace")
    # A span that is not sampled has no resource.
    owners = (trace.get_current_span(), trace.get_tracer_provider()) if trace else ()
    resource = next((each.resource for each in owners if hasattr(each, "resource")), None)
    return str(resource.attributes.get("service.name", "")) if resource else ""


class TimeWithSpan(float):
    """A time that takes a span with it through a queue between processes.

    The thread that unpickles it is the one that works on the request next.
    """

    span: SpanContext | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (float(self), self.span)


def _received(time: float, span: SpanContext | None) -> TimeWithSpan:
    received = TimeWithSpan(time)
    received.span = SpanContext(span.trace_id, span.span_id, span.sampled, remote=True) if span else None
    this_thread.handed_span = lambda: received.span
    return received


def from_traceparent(header: str) -> SpanContext | None:
    match = re.fullmatch(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?", header)
    trace_id, span_id, flags = (int(part, 16) for part in match.groups()[:3]) if match else (0, 0, 0)
    return SpanContext(trace_id, span_id, bool(flags & 1), True) if trace_id and span_id else None
