"""OpenTelemetry's standard variables, read once and checked before anything starts.

The job reads them too, so this uses no part of OpenTelemetry.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from otelprof.core import context, log, urls
from otelprof.core.errors import OptionError

Signal = Literal["traces", "metrics", "logs"]
_PROTOCOLS = {"otlp_proto_http": "http/protobuf", "otlp_proto_grpc": "grpc"}


@dataclass(frozen=True)
class Endpoint:
    signal: Signal
    protocol: str
    url: str
    # As the user gave it, but without its password.
    shown: str
    timeout: float
    compression: str
    # Of metrics. Otherwise they are cumulative.
    sends_deltas: bool = False

    def setting(self, name: str) -> str:
        """Such as `HEADERS` or `CERTIFICATE`."""
        return _text(_otlp_variable(self.signal, name))


@dataclass(frozen=True)
class Limits:
    """Of each span. `None` is no limit."""

    attributes: int | None
    events: int | None
    value_characters: int | None


@dataclass(frozen=True)
class Settings:
    disabled: bool
    to_files: bool
    otlp_traces: Endpoint | None
    # The application's own `SpanExporter`, which it shuts down itself.
    span_exporter: Any
    named_exporters: tuple[str, ...]
    prometheus: tuple[str, int] | None
    otlp_metrics: Endpoint | None
    push_seconds: float
    limits: Limits
    launcher: context.SpanContext | None
    # The variables as they were when these were read.
    environment: dict[str, str]
    otlp_logs: Endpoint | None = None

    @property
    def exports_traces(self) -> bool:
        return (
            bool(self.to_files or self.otlp_traces or self.named_exporters) or self.span_exporter is not None
        )

    @classmethod
    def for_nothing(cls) -> "Settings":
        """Nothing is exported."""
        return cls(False, False, None, None, (), None, None, 60, Limits(None, None, None), None, {})

    @classmethod
    def from_environment(cls, span_exporter: Any = None) -> "Settings":
        has_endpoint = _text(_otlp_variable("traces", "ENDPOINT"))
        traces = (
            _names("OTEL_TRACES_EXPORTER", "otlp" if has_endpoint else "") if span_exporter is None else []
        )
        metrics = _names("OTEL_METRICS_EXPORTER", "prometheus")
        traces_protocol, metrics_protocol = _take_protocol(traces), _take_protocol(metrics)
        for name in sorted(set(metrics) - {"prometheus", "otlp", "none"}):
            raise OptionError.of("OTEL_METRICS_EXPORTER", name, "prometheus, otlp or none")
        return cls(
            disabled=_text("OTEL_SDK_DISABLED").lower() == "true",
            to_files=not traces and span_exporter is None,
            otlp_traces=_endpoint("traces", traces_protocol) if "otlp" in traces else None,
            span_exporter=span_exporter,
            named_exporters=tuple(_installed(name) for name in traces if name not in ("otlp", "none")),
            prometheus=_prometheus_address() if "prometheus" in metrics else None,
            otlp_metrics=_endpoint("metrics", metrics_protocol) if "otlp" in metrics else None,
            push_seconds=_integer("OTEL_METRIC_EXPORT_INTERVAL", 60_000, 1, 10**9) / 1000,
            limits=Limits(
                _limit(128, "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT"),
                _limit(128, "OTEL_SPAN_EVENT_COUNT_LIMIT"),
                _limit(None, "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"),
            ),
            launcher=context.from_traceparent(_text("TRACEPARENT")),
            environment=dict(os.environ),
            otlp_logs=_logs(traces_protocol) if span_exporter is None else None,
        )


def _logs(traces_protocol: str) -> Endpoint | None:
    """A value that otelprof cannot use is no error, because it may be meant for the application's logs."""
    names = _names("OTEL_LOGS_EXPORTER", "otlp" if _text(_otlp_variable("logs", "ENDPOINT")) else "")
    protocol = _take_protocol(names)
    # One address speaks one protocol.
    if not (protocol or _text("OTEL_EXPORTER_OTLP_LOGS_PROTOCOL") or _has_own_endpoint("logs", "traces")):
        protocol = traces_protocol or _text(_otlp_variable("traces", "PROTOCOL")).lower()
    try:
        return _endpoint("logs", protocol * (protocol in _PROTOCOLS.values())) if "otlp" in names else None
    except OptionError as error:
        log.say_once("logs", f"findings are not sent as log records: {error}")
        return None


def _has_own_endpoint(*signals: Signal) -> bool:
    return any(_text(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT") for signal in signals)


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _names(variable: str, default: str) -> list[str]:
    names = (name.strip().lower() for name in (_text(variable) or default).split(","))
    return list(dict.fromkeys(filter(None, names)))


def _take_protocol(names: list[str]) -> str:
    """The Python SDK has a name for each protocol's exporter. This changes it to `otlp`."""
    protocol = ""
    for place, name in enumerate(names):
        if name in _PROTOCOLS:
            names[place], protocol = "otlp", _PROTOCOLS[name]
    return protocol


def _integer(variable: str, default: int, least: int, most: int) -> int:
    text = _text(variable) or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise OptionError.of(variable, text, f"a whole number from {least} to {most}")
    return int(text)


def _limit(default: int | None, *variables: str) -> int | None:
    """As in the SDK, the first variable that is set wins, and an empty one means no limit."""
    for variable in variables:
        if variable in os.environ:
            return _integer(variable, 0, 0, 2**63) if _text(variable) else None
    return default


def _prometheus_address() -> tuple[str, int]:
    host = _text("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1"
    return host, _integer("OTEL_EXPORTER_PROMETHEUS_PORT", 9464, 0, 65535)


def _otlp_variable(signal: Signal, setting: str) -> str:
    """The signal's own variable wins over the general one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if _text(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _endpoint(signal: Signal, protocol: str) -> Endpoint:
    def choice(setting: str, *choices: str) -> str:
        variable = _otlp_variable(signal, setting)
        value = _text(variable).lower() or choices[0]
        if value not in choices:
            raise OptionError.of(variable, value, " or ".join(choices))
        return value

    protocol = protocol or choice("PROTOCOL", "http/protobuf", "grpc")
    variable = _otlp_variable(signal, "ENDPOINT")
    url = _text(variable) or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    shown = urls.shown(url)
    try:
        parts = urlsplit(url if "//" in url or protocol != "grpc" else f"//{url}")
        valid = parts.port != 0 and (
            protocol == "grpc" or (parts.scheme in ("http", "https") and parts.hostname)
        )
    except ValueError:
        valid = url.startswith("unix:") and protocol == "grpc"
    if not valid:
        raise OptionError.of(variable, shown, "a URL such as http://localhost:4318")
    if protocol != "grpc" and variable == "OTEL_EXPORTER_OTLP_ENDPOINT":
        url = f"{url.removesuffix('/')}/v1/{signal}"
    # The specification says milliseconds, and 0 for no limit. The Python SDK reads seconds.
    given = _integer(_otlp_variable(signal, "TIMEOUT"), 10_000, 0, 10**9)
    timeout = (given if given < 1000 else given / 1000) or 3600
    preferences = ("cumulative", "delta", "lowmemory")
    deltas = signal == "metrics" and choice("TEMPORALITY_PREFERENCE", *preferences) != "cumulative"
    compression = choice("COMPRESSION", "none", "gzip", "deflate")
    return Endpoint(signal, protocol, url, shown, timeout, compression, deltas)


def _installed(exporter: str) -> str:
    from importlib.metadata import entry_points

    installed = entry_points(group="opentelemetry_traces_exporter").names
    if exporter not in installed:
        choices = ", ".join(sorted(installed | {"otlp", "none"}))
        raise OptionError.of("OTEL_TRACES_EXPORTER", exporter, f"an exporter that is installed: {choices}")
    return exporter
