"""OpenTelemetry's standard variables, read once and checked before anything starts.

The job reads them too, so this uses no part of OpenTelemetry. They may be meant for the application's SDK, so
a value that otelprof cannot use is no error. It is noted in `Settings.ignored`, and the default is used.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from otelprof.core import context, urls, variables
from otelprof.core.variables import Format, Ignored, Reader, choice, refusal, text

Signal = Literal["traces", "metrics", "logs"]
PROMETHEUS_HOST = "127.0.0.1"
_LONGEST_DNS_LABEL = 63
# The Python SDK also has a name for each protocol's exporter.
_PROTOCOL_BY_EXPORTER = {"otlp": "", "otlp_proto_http": "http/protobuf", "otlp_proto_grpc": "grpc"}
_WITHOUT_AN_EXPORTER = {
    "traces": "traces go to local files",
    "metrics": "metrics are served for Prometheus",
    "logs": "findings are not sent as log records",
}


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
    uses_tls: bool = False

    def setting(self, name: str) -> str:
        """Such as `HEADERS` or `CERTIFICATE`."""
        return text(_otlp_variable(self.signal, name))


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
    # The share of traces with no parent span that are exported.
    sampled_share: float = 1
    # The exporter warns of these, so that launchers and DataLoader workers do not repeat the warnings.
    ignored: tuple[Ignored, ...] = ()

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
        reader = Reader()
        traces = _Exporters(None, ()) if span_exporter is not None else _exporters(reader, "traces")
        metrics = _exporters(reader, "metrics")
        logs = _exporters(reader, "logs", traces.otlp) if span_exporter is None else _Exporters(None, ())
        if text("OTEL_CONFIG_FILE"):
            reader.ignore("otelprof does not read OTEL_CONFIG_FILE", "it follows only the other variables")
        return cls(
            disabled=reader.read(["OTEL_SDK_DISABLED"], variables.BOOLEAN, "", "otelprof stays on") == "true",
            to_files=traces.is_empty and span_exporter is None,
            otlp_traces=traces.otlp,
            span_exporter=span_exporter,
            named_exporters=tuple(name for name in traces.others if name != "none"),
            prometheus=_prometheus(reader) if metrics.is_empty or "prometheus" in metrics.others else None,
            otlp_metrics=metrics.otlp,
            push_seconds=_push_seconds(reader) if metrics.otlp else 60,
            limits=Limits(
                _limit(reader, 128, "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT"),
                _limit(reader, 128, "OTEL_SPAN_EVENT_COUNT_LIMIT"),
                _limit(
                    reader,
                    None,
                    "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT",
                    "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
                ),
            ),
            launcher=reader.read(["TRACEPARENT"], _TRACEPARENT, None, "steps link to no trace"),
            environment=dict(os.environ),
            otlp_logs=logs.otlp,
            sampled_share=_sampled_share(reader),
            ignored=reader.ignored,
        )


@dataclass(frozen=True)
class _Exporters:
    """The usable exporters of one signal."""

    otlp: Endpoint | None
    # The names of the other exporters, which may include `none`.
    others: tuple[str, ...]

    @property
    def is_empty(self) -> bool:
        return self.otlp is None and not self.others


def _exporters(reader: Reader, signal: Signal, otlp_traces: Endpoint | None = None) -> _Exporters:
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    default = "otlp" if signal != "metrics" and text(_otlp_variable(signal, "ENDPOINT")) else ""
    names = (name.strip().lower() for name in (text(variable) or default).split(","))
    protocol, others, problems = None, [], []
    for name in dict.fromkeys(filter(None, names)):
        if name in _PROTOCOL_BY_EXPORTER:
            protocol = _PROTOCOL_BY_EXPORTER[name] or protocol or ""
        elif name == "none" or name in _other_exporters(signal):
            others.append(name)
        else:
            choices = ", ".join(sorted({*_other_exporters(signal), "otlp"}))
            problems.append(refusal(variable, name, f"an exporter that otelprof has ({choices})"))
    otlp = None
    if protocol is not None:
        protocol = protocol or _protocol(reader, signal, otlp_traces)
        if (url := _url(signal, protocol)) is not None:
            otlp = _endpoint(reader, signal, protocol, url)
        else:
            # Neither the general endpoint nor localhost stands in, since the user meant another address.
            variable = _otlp_variable(signal, "ENDPOINT")
            problems.append(refusal(variable, urls.shown(text(variable)), "a URL such as http://host:4318"))
    exporters = _Exporters(otlp, tuple(others))
    remaining = " and ".join(["otlp", *others] if otlp else others)
    for problem in problems:
        reader.ignore(
            problem, _WITHOUT_AN_EXPORTER[signal] if exporters.is_empty else f"{signal} use only {remaining}"
        )
    return exporters


def _other_exporters(signal: Signal) -> set[str]:
    if signal == "traces":
        from importlib.metadata import entry_points

        return entry_points(group="opentelemetry_traces_exporter").names
    return {"prometheus"} if signal == "metrics" else set()


def _otlp_variables(signal: Signal, setting: str) -> tuple[str, str]:
    """The signal's own variable wins over the general one."""
    return f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"


def _otlp_variable(signal: Signal, setting: str) -> str:
    own, general = _otlp_variables(signal, setting)
    return own if text(own) else general


def _protocol(reader: Reader, signal: Signal, otlp_traces: Endpoint | None) -> str:
    """Logs that share the address of `otlp_traces` follow it, because one address speaks one protocol."""
    candidates: tuple[str, ...] = _otlp_variables(signal, "PROTOCOL")
    own_addresses = (_otlp_variables(sharer, "ENDPOINT")[0] for sharer in (signal, "traces"))
    if signal == "logs" and not any(map(text, (candidates[0], *own_addresses))):
        if otlp_traces:
            return otlp_traces.protocol
        candidates = _otlp_variables("traces", "PROTOCOL")
    variable = next(filter(text, candidates), "")
    if variable and text(variable).lower() == "http/json":
        # The address is one for HTTP, whatever the general variable says.
        candidates = (variable,)
    return reader.read(candidates, choice("http/protobuf", "grpc"), "http/protobuf", "http/protobuf is used")


def _url(signal: Signal, protocol: str) -> str | None:
    """`None` if the endpoint is malformed."""
    variable = _otlp_variable(signal, "ENDPOINT")
    url = text(variable) or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    if protocol == "grpc" and url.startswith("unix:"):
        return url
    try:
        parts = urlsplit(url if "//" in url or protocol != "grpc" else f"//{url}")
        # gRPC has schemes of its own, as in `dns:///host:4317`.
        is_grpc_target = protocol == "grpc" and parts.scheme not in ("http", "https")
        has_host = is_grpc_target or (parts.scheme in ("http", "https") and parts.hostname)
        labels = parts.hostname.removesuffix(".").split(".") if parts.hostname else []
        if not all(0 < len(label) <= _LONGEST_DNS_LABEL for label in labels):
            return None
        if not has_host or parts.port == 0 or " " in parts.netloc or not url.isprintable():
            return None
    except ValueError:
        return None
    is_base = protocol != "grpc" and variable == "OTEL_EXPORTER_OTLP_ENDPOINT"
    return f"{url.removesuffix('/')}/v1/{signal}" if is_base else url


def _endpoint(reader: Reader, signal: Signal, protocol: str, url: str) -> Endpoint:
    def read_choice(setting: str, instead: str, *choices: str) -> str:
        return reader.read(_otlp_variables(signal, setting), choice(*choices), choices[0], instead)

    timeout = reader.read(_otlp_variables(signal, "TIMEOUT"), variables.TIMEOUT, 10, "the timeout is 10 s")
    compression = read_choice("COMPRESSION", "requests are not compressed", "none", "gzip", "deflate")
    sends_deltas = False
    if signal == "metrics":
        preferences = ("cumulative", "delta", "lowmemory")
        sends_deltas = (
            read_choice("TEMPORALITY_PREFERENCE", "metrics are cumulative", *preferences) != "cumulative"
        )
    scheme = url.partition("://")[0].lower()
    uses_tls = scheme != "http"
    if protocol == "grpc" and scheme != "https":
        instead = "TLS is used unless the endpoint begins with http://"
        if insecure := reader.read(_otlp_variables(signal, "INSECURE"), variables.BOOLEAN, "", instead):
            uses_tls = insecure == "false"
    shown = urls.shown(text(_otlp_variable(signal, "ENDPOINT")) or url.removesuffix(f"/v1/{signal}"))
    return Endpoint(signal, protocol, url, shown, timeout, compression, sends_deltas, uses_tls)


def _prometheus(reader: Reader) -> tuple[str, int]:
    host = text("OTEL_EXPORTER_PROMETHEUS_HOST").removeprefix("[").removesuffix("]") or PROMETHEUS_HOST
    return host, reader.read(["OTEL_EXPORTER_PROMETHEUS_PORT"], variables.PORT, 9464, "the port is 9464")


def _push_seconds(reader: Reader) -> float:
    return reader.read(["OTEL_METRIC_EXPORT_INTERVAL"], variables.INTERVAL, 60, "pushes are 60 s apart")


def _limit(reader: Reader, default: int | None, *candidates: str) -> int | None:
    """As in the SDK, the first variable that is set wins, and an empty one means no limit."""
    first_set = next((variable for variable in candidates if variable in os.environ), None)
    if first_set and not text(first_set):
        return None
    instead = "there is no limit" if default is None else f"the limit is {default}"
    return reader.read(candidates, variables.COUNT, default, instead)


def _sampled_share(reader: Reader) -> float:
    """The application has decided already for a step under its span, so `parentbased_` changes nothing."""
    names = ("always_on", "always_off", "traceidratio")
    samplers = choice(*names, *(f"parentbased_{name}" for name in names))
    instead = "every trace that otelprof keeps is exported"
    sampler = reader.read(["OTEL_TRACES_SAMPLER"], samplers, "always_on", instead)
    if sampler.endswith("traceidratio"):
        return reader.read(["OTEL_TRACES_SAMPLER_ARG"], variables.SHARE, 1, instead)
    return 0 if sampler.endswith("always_off") else 1


def _launcher(traceparent: str) -> context.SpanContext:
    if (span := context.from_traceparent(traceparent.lower())) is None:
        raise ValueError
    return span


_TRACEPARENT = Format("a W3C traceparent", _launcher)
