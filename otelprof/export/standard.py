"""OpenTelemetry's standard variables, read once and checked before anything starts."""

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, sampling
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otelprof.errors import OptionError
from otelprof.export.transport import Endpoint, Signal

_SAMPLED = sampling.Decision.RECORD_AND_SAMPLE
_PROTOCOLS = {"http/protobuf": "otelprof.export.otlp_http", "grpc": "otelprof.export.otlp_grpc"}


@dataclass(frozen=True)
class Settings:
    disabled: bool
    to_files: bool
    otlp_traces: Endpoint | None
    # The application's own, which it shuts down itself.
    span_exporter: SpanExporter | None
    named_exporters: dict[str, Callable[[], SpanExporter]]
    prometheus: tuple[str, int] | None
    otlp_metrics: Endpoint | None
    push_seconds: float
    sampler: sampling.Sampler
    limits: SpanLimits
    launcher: trace.SpanContext | None
    sdk_resource: Resource
    user_resource: Resource

    @property
    def exports_traces(self) -> bool:
        return bool(self.to_files or self.otlp_traces or self.span_exporter or self.named_exporters)

    def samples(self, trace_id: int, name: str, has_parent: bool) -> bool:
        """The application has decided already for a step under its span."""
        return has_parent or self.sampler.should_sample(None, trace_id, name).decision is _SAMPLED

    @classmethod
    def from_environment(cls, span_exporter: SpanExporter | None = None) -> "Settings":
        has_endpoint = _text(_otlp_variable("traces", "ENDPOINT"))
        traces = (
            _names("OTEL_TRACES_EXPORTER", "otlp" if has_endpoint else "") if span_exporter is None else []
        )
        metrics = _names("OTEL_METRICS_EXPORTER", "prometheus")
        for name in sorted(set(metrics) - {"prometheus", "otlp", "none"}):
            raise OptionError.of("OTEL_METRICS_EXPORTER", name, "prometheus, otlp or none")
        try:
            limits = SpanLimits()
        except ValueError as error:
            raise OptionError(str(error)) from None
        return cls(
            disabled=_text("OTEL_SDK_DISABLED").lower() == "true",
            to_files=not traces and span_exporter is None,
            otlp_traces=_endpoint("traces") if "otlp" in traces else None,
            span_exporter=span_exporter,
            named_exporters={name: _exporter(name) for name in traces if name not in ("otlp", "none")},
            prometheus=_prometheus_address() if "prometheus" in metrics else None,
            otlp_metrics=_endpoint("metrics") if "otlp" in metrics else None,
            push_seconds=_integer("OTEL_METRIC_EXPORT_INTERVAL", 60_000, 1, 10**9) / 1000,
            sampler=sampling._get_from_env_or_default(),
            limits=limits,
            launcher=_launcher(),
            sdk_resource=Resource.create(),
            user_resource=OTELResourceDetector().detect(),
        )


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _names(variable: str, default: str) -> list[str]:
    return [name.strip().lower() for name in (_text(variable) or default).split(",") if name.strip()]


def _integer(variable: str, default: int, least: int, most: int) -> int:
    text = _text(variable) or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise OptionError.of(variable, text, f"a whole number from {least} to {most}")
    return int(text)


def _prometheus_address() -> tuple[str, int]:
    host = _text("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1"
    return host, _integer("OTEL_EXPORTER_PROMETHEUS_PORT", 9464, 0, 65535)


def _otlp_variable(signal: Signal, setting: str) -> str:
    """The signal's own variable wins over the general one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if _text(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _endpoint(signal: Signal) -> Endpoint:
    def choice(setting: str, *choices: str) -> str:
        variable = _otlp_variable(signal, setting)
        value = _text(variable).lower() or choices[0]
        if value not in choices:
            raise OptionError.of(variable, value, " or ".join(choices))
        return value

    protocol = choice("PROTOCOL", *_PROTOCOLS)
    variable = _otlp_variable(signal, "ENDPOINT")
    url = _text(variable) or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    # A URL may hold a password.
    shown = url if "@" not in url else url.partition("//")[0] + "//" + url.rpartition("@")[2]
    try:
        parts = urlsplit(url if "//" in url or protocol != "grpc" else f"//{url}")
        valid = parts.port != 0 and (
            protocol == "grpc" or (parts.scheme in ("http", "https") and parts.hostname)
        )
    except ValueError:
        valid = url.startswith("unix:") and protocol == "grpc"
    if not valid:
        raise OptionError.of(variable, shown, "a URL such as http://localhost:4318")
    # The specification says milliseconds and 0 for no limit. The stock exporters read seconds.
    timeout = _integer(_otlp_variable(signal, "TIMEOUT"), 10_000, 0, 10**9) / 1000 or 3600
    compression = choice("COMPRESSION", "none", "gzip", "deflate")
    # Imported here, on the job's thread, so that no import is half done on ours when the job forks.
    # grpc is imported only if chosen, because it has killed forked DataLoader workers.
    transport = importlib.import_module(_PROTOCOLS[protocol])
    return Endpoint(shown, functools.partial(transport.Transport, signal, timeout, compression))


def _exporter(name: str) -> Callable[[], SpanExporter]:
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        choices = ", ".join(sorted(installed.names | {"none"}))
        raise OptionError.of("OTEL_TRACES_EXPORTER", name, f"an exporter that is installed: {choices}")
    make: Callable[[], SpanExporter] = installed[name].load()
    return make


def _launcher() -> trace.SpanContext | None:
    carrier = {"traceparent": _text("TRACEPARENT")}
    context = trace.get_current_span(TraceContextTextMapPropagator().extract(carrier)).get_span_context()
    return context if context.is_valid else None
