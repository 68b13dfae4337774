"""`trace_handler`, for a job that runs torch.profiler itself."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otelprof.core import log
from otelprof.ingest import results
from otelprof.runtime import lifecycle

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter


def trace_handler(*, span_exporter: "SpanExporter | None" = None, **options: object) -> Callable[[Any], None]:
    """A function for `torch.profiler.profile(on_trace_ready=...)`, which exports a trace for each step.

    It takes the options of `start`. While otelprof is running already, it uses that session's instead.
    `otelprof.stop()` flushes, and so does exit.
    """
    resolved, settings = lifecycle.resolve(options, span_exporter)

    def export(profiler: Any) -> None:
        with log.contained("exporting this profile"):
            if session := lifecycle.THIS_PROCESS.session_for_profiles(resolved, settings):
                session.take(results.profile_of(profiler.profiler), session.parent_span())

    return export
