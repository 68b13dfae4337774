"""The resource and scope that go around the engine's encoded spans."""

import logging
from collections.abc import Mapping

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from otelprof.core import log
from otelprof.core.identity import Identity, clean
from otelprof.core.version import __version__

SCOPE = InstrumentationScope(name="otelprof", version=__version__)
# Every root span of the other scope is a step.
FINDINGS_SCOPE = InstrumentationScope(name="otelprof.findings", version=__version__)


class Envelope:
    def __init__(self, identity: Identity) -> None:
        self._defaults, self._users = _detected_resources()
        self.identify(identity)

    def identify(self, identity: Identity) -> None:
        known: dict[str, str | int | None] = {
            "service.name": identity.service,
            "service.instance.id": f"{identity.host}:{identity.pid}",
            "host.name": identity.host,
            "process.pid": identity.pid,
            "pytorch.version": identity.torch_version,
            "pytorch.rank": identity.rank,
            "pytorch.local_rank": identity.local_rank,
            "pytorch.world_size": identity.world_size,
            "otelprof.run.id": identity.run_id,
            "otelprof.run.scheduler_id": identity.scheduler_id,
            "otelprof.run.attempt": identity.attempt,
        }
        ours = Resource({key: value for key, value in known.items() if value is not None and value != ""})
        merged = dict(self._defaults.merge(ours).merge(self._users).attributes)
        merged["service.name"] = identity.application_service or merged["service.name"]
        # Every process of a container inherits the same variable, and their series would merge.
        if instance := self._users.attributes.get("service.instance.id"):
            merged["service.instance.id"] = f"{instance}:{identity.pid}"
        self.service = clean(str(merged["service.name"]))
        attributes = encoded_attributes(merged)
        self.resource = resource_pb2.Resource(attributes=attributes)
        self._resource_field = ResourceSpans(resource=self.resource).SerializeToString()
        # Prometheus would put the namespace into `job`, which rules and links take for the service's name.
        self.metrics_resource = resource_pb2.Resource(
            attributes=[each for each in attributes if each.key != "service.namespace"]
        )

    def request(self, spans: list[bytes], scope: InstrumentationScope = SCOPE) -> bytes:
        """An `ExportTraceServiceRequest`, put together without parsing the spans."""
        scope_spans = _field(2, [ScopeSpans(scope=scope).SerializeToString(), *spans])
        return b"".join(_field(1, [self._resource_field, *scope_spans]))


def _detected_resources() -> tuple[Resource, Resource]:
    """What the SDK detects, and what the user's variables say.

    The SDK logs each entry that it cannot use, twice or with a traceback. One line of ours replaces those.
    """
    problems: list[str] = []

    def keeps_record(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        problems.append(record.getMessage())
        return False

    logger = logging.getLogger(Resource.__module__)
    logger.addFilter(keeps_record)
    try:
        users = OTELResourceDetector().detect()
        try:
            defaults = Resource.create()
        except Exception as error:
            # A detector may raise anything, and older SDKs raise for one that is not installed.
            problems.append(repr(error))
            defaults = Resource({"service.name": "unknown_service"})
    finally:
        logger.removeFilter(keeps_record)
    for problem in problems:
        log.say_once(
            problem,
            "an entry of OTEL_RESOURCE_ATTRIBUTES or OTEL_EXPERIMENTAL_RESOURCE_DETECTORS cannot be used, "
            f"so the resource goes without it ({problem})",
        )
    return defaults, users


def encoded_attributes(attributes: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=clean(key), value=_encoded(value)) for key, value in attributes.items()]


def _encoded(value: object) -> AnyValue:
    match value:
        case bool():
            return AnyValue(bool_value=value)
        case int():
            return AnyValue(int_value=value)
        case float():
            return AnyValue(double_value=value)
        case list() | tuple():
            return AnyValue(array_value=ArrayValue(values=map(_encoded, value)))
    return AnyValue(string_value=clean(str(value)))


def _field(number: int, parts: list[bytes]) -> list[bytes]:
    header, length = bytearray([number << 3 | 2]), sum(map(len, parts))
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*header, length]), *parts]
