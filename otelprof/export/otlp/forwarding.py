"""Sends the traces that a run has left in files to a collector."""

import base64
import json
import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof.core.settings import Endpoint
from otelprof.export.otlp import transport
from otelprof.export.otlp.destination import Destination, Request
from otelprof.ingest.stored import traces

_POLL_SECONDS = 0.5


def forward(files: Iterable[Path], endpoint: Endpoint, retry_seconds: float) -> tuple[int, bool]:
    """Gives the number of spans that were accepted, and whether those were all."""
    changed, counts = threading.Condition(), Counter[str]()
    destination = Destination(endpoint.shown, transport.connect(endpoint), retry_seconds, changed)
    try:
        for file in files:
            for _, line in traces.lines_of(file):
                if (request := _request_in(line, file)) is None:
                    continue
                spans = sum(len(scope.spans) for each in request.resource_spans for scope in each.scope_spans)
                counts["read"] += spans
                payload = request.SerializeToString()
                destination.add(Request(payload, 0, spans, lambda lost, _: counts.update(lost=lost)))
                with changed:
                    while not (destination.is_idle or destination.has_given_up):
                        changed.wait(_POLL_SECONDS)
                if destination.has_given_up:
                    break
            if destination.has_given_up:
                break
        gave_up = destination.has_given_up
    finally:
        destination.begin_close(time.monotonic() + 2, persist=False)
        destination.close()
    return counts["read"] - counts["lost"], not (gave_up or counts["lost"])


def _with_ids_in_base64(message: dict[str, Any]) -> dict[str, Any]:
    """OTLP's JSON writes them in hex, unlike protobuf's."""
    for key in message.keys() & {"traceId", "spanId", "parentSpanId"}:
        message[key] = base64.b64encode(bytes.fromhex(message[key])).decode()
    return message


def _request_in(line: bytes, file: Path) -> ExportTraceServiceRequest | None:
    try:
        return json_format.ParseDict(
            json.loads(line, object_hook=_with_ids_in_base64), ExportTraceServiceRequest()
        )
    except (ValueError, TypeError, RecursionError, json_format.ParseError):
        traces.warn_of_damage(file)
        return None
