"""What every destination of an encoded OTLP request looks like."""

import contextlib
import importlib
import os
import re
import ssl
import sys
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otelprof.core import log
from otelprof.core.settings import Endpoint

_REASON_CHARACTERS = 200
_SHORTEST_SECRET = 4
# The names and values that each protocol's library sends. In gRPC, a name that ends in `-bin` needs bytes.
_HEADERS = {
    "http/protobuf": (r"[a-z0-9_!#$%&'*+.^`|~-]+", r"[\t -~\xa0-\xff]*"),
    "grpc": (r"[a-z0-9_.-]+(?<!-bin)", r"[ -~]*"),
}
_MODULES = {"http/protobuf": "otelprof.export.otlp.http", "grpc": "otelprof.export.otlp.grpc"}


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


class Unsupported(Undelivered):
    """The server does not take this signal."""


def load(endpoint: Endpoint) -> ModuleType:
    """Each protocol's library is large, so only the chosen one is imported."""
    return importlib.import_module(_MODULES[endpoint.protocol])


def connect(endpoint: Endpoint) -> Sink:
    sink: Sink = load(endpoint).Transport(endpoint)
    return sink


def load_sdk() -> ModuleType:
    """Importing the SDK's tracing raises `ValueError` for a malformed limit, so only its users import it."""
    return importlib.import_module("otelprof.export.otlp.sdk")


def connect_named(exporter: str) -> Sink:
    make = entry_points(group="opentelemetry_traces_exporter")[exporter].load()
    sink: Sink = load_sdk().SdkSink(make(), owned=True)
    return sink


def headers_of(endpoint: Endpoint) -> dict[str, str]:
    """The SDK's parser would log an entry that it cannot read, secret and all."""
    headers = {}
    valid_name, valid_value = _HEADERS[endpoint.protocol]
    for entry in filter(str.strip, endpoint.setting("HEADERS").split(",")):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if equals and re.fullmatch(valid_name, name.lower()) and re.fullmatch(valid_value, value):
            headers[name.lower()] = value
        else:
            log.say_once(
                "headers", "a malformed entry of OTEL_EXPORTER_OTLP_HEADERS is ignored: use name=value"
            )
    return headers


class Certificates(NamedTuple):
    """Paths, which are empty where none is given."""

    trusted: str = ""
    client: str = ""
    client_key: str = ""


def certificates_of(endpoint: Endpoint) -> Certificates:
    """Raises `OSError` for a file that cannot be used, since every request would then be lost.

    The system's certificates do not stand in, because the user has asked for others.
    """
    if not endpoint.uses_tls:
        return Certificates()
    trusted, client = endpoint.setting("CERTIFICATE"), endpoint.setting("CLIENT_CERTIFICATE")
    # A certificate's file may hold its key. A key without a certificate has no use.
    key = (endpoint.setting("CLIENT_KEY") or client) if client else ""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if trusted and not os.path.isdir(trusted):
            context.load_verify_locations(trusted)
    except OSError as error:
        raise OSError(f"the certificate {trusted} cannot be used: {error.strerror}") from None
    try:
        if client:
            # Without a password, OpenSSL would ask for one on the job's terminal.
            context.load_cert_chain(client, key, password="")
    except OSError as error:
        raise OSError(
            f"the client certificate {client} or its key cannot be used: {error.strerror}"
        ) from None
    return Certificates(trusted, client, key)


def with_reason(status: str, reason: str, endpoint: Endpoint) -> str:
    """Adds the server's own words, without any credentials that it repeats."""
    for value in headers_of(endpoint).values():
        for secret in (word for word in value.split() if len(word) >= _SHORTEST_SECRET):
            reason = reason.replace(secret, "...")
    reason = " ".join(reason.split())[:_REASON_CHARACTERS]
    return f"{status}: {reason}" if reason else status


def provided_credentials(endpoint: Endpoint) -> Any:
    """What the plug-in gives that the Python SDK's variables name, if they name one."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{'GRPC' if endpoint.protocol == 'grpc' else 'HTTP'}"
    for variable in (
        f"{prefix}_{endpoint.signal.upper()}_CREDENTIAL_PROVIDER",
        f"{prefix}_CREDENTIAL_PROVIDER",
    ):
        if name := os.environ.get(variable):
            return entry_points(group="opentelemetry_otlp_credential_provider")[name].load()()
    return None


def rejected_in(response: bytes) -> int:
    """The responses for all signals have one layout."""
    try:
        return max(ExportTraceServiceResponse.FromString(response).partial_success.rejected_spans, 0)
    except DecodeError:
        return 0


def out_of_traces() -> contextlib.AbstractContextManager[None]:
    """On a thread of the job, this keeps the application's instrumentation from tracing our requests."""
    utilities = sys.modules.get("opentelemetry.instrumentation.utils")
    return getattr(utilities, "suppress_instrumentation", contextlib.nullcontext)()
