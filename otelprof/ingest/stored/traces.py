"""Reads the spans in a run's trace files. Each line of such a file is a request in OTLP's JSON."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from otelprof.core import log
from otelprof.ingest import bounded

# A line is one request, and collectors refuse those of over 4 MiB.
_LONGEST_LINE = 64 * 2**20
_Time = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Scalar(Struct, rename="camel", gc=False):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None

    def plain(self) -> object:
        for scalar in (self.string_value, self.int_value, self.double_value, self.bool_value):
            if scalar is not None:
                return scalar
        return ""


class _Array(Struct, gc=False):
    values: list[_Scalar] = []


class _Value(_Scalar, gc=False):
    array_value: _Array | None = None

    def plain(self) -> object:
        if self.array_value is None:
            return _Scalar.plain(self)
        return [value.plain() for value in self.array_value.values]


class _Attribute(Struct, gc=False):
    key: str
    value: _Value


class SpanId(Struct, rename="camel", gc=False):
    """All that an index needs. Decoding skips the rest."""

    trace_id: str


class Span(SpanId, gc=False):
    span_id: str
    name: str
    start_time_unix_nano: _Time
    end_time_unix_nano: _Time
    parent_span_id: str = ""
    attributes: list[_Attribute] = []


_Span = TypeVar("_Span", bound=SpanId)


class _ScopeSpans(Struct, Generic[_Span]):
    spans: list[_Span] = []


class _ResourceSpans(Struct, Generic[_Span], rename="camel"):
    scope_spans: list[_ScopeSpans[_Span]] = []


class _Request(Struct, Generic[_Span], rename="camel"):
    resource_spans: list[_ResourceSpans[_Span]]


def lines_of(file: Path) -> Iterator[tuple[int, bytes]]:
    """Each with its offset."""
    offset, is_inside_long_line = 0, False
    try:
        with bounded.open_regular(file) as opened:
            while line := opened.readline(_LONGEST_LINE):
                if is_inside_long_line or len(line) == _LONGEST_LINE:
                    is_inside_long_line = not line.endswith(b"\n")
                    warn_of_damage(file)
                elif not line.isspace():
                    yield offset, line
                offset += len(line)
    except FileNotFoundError:
        log.say(f"{file} is left out: its job has just replaced it")


def warn_of_damage(file: Path) -> None:
    log.say_once(str(file), f"{file} has a line that is cut short or damaged, which is left out")


def spans_in(line: bytes, kind: type[_Span], file: Path) -> list[_Span]:
    try:
        # OTLP's JSON writes 64-bit numbers as text, which only lax decoding takes.
        request = msgspec.json.decode(line, type=_Request[kind], strict=False)  # type: ignore[valid-type]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        warn_of_damage(file)
        return []
    return [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]


@dataclass
class Node:
    name: str
    start: int
    end: int
    attributes: dict[str, object]
    children: "list[Node]"

    @property
    def kind(self) -> str:
        return str(self.attributes.get("otelprof.kind", "other"))


def steps_of(spans: Iterable[Span]) -> Iterator[tuple[str, Node]]:
    """Each step's trace id and tree. Several steps can share a request's trace."""
    nodes: dict[tuple[str, str], Node] = {}
    children = defaultdict(list)
    roots = []
    for span in spans:
        attributes = {each.key: each.value.plain() for each in span.attributes}
        node = Node(span.name, span.start_time_unix_nano, span.end_time_unix_nano, attributes, [])
        nodes[span.trace_id, span.span_id] = node
        if node.kind == "step":
            roots.append((span.trace_id, node))
        else:
            children[span.trace_id, span.parent_span_id].append(node)
    for key, own in children.items():
        # A file that was deleted to make room may have held the parent.
        if key in nodes:
            nodes[key].children = own
    return iter(roots)


def all_steps(files: Iterable[Path]) -> Iterator[tuple[str, Node]]:
    """Of one process. A step's spans follow each other, its own first, so only one step is held at a time."""
    held: list[Span] = []
    for file in files:
        for _, line in lines_of(file):
            for span in spans_in(line, Span, file):
                if any(
                    each.key == "otelprof.kind" and each.value.string_value == "step"
                    for each in span.attributes
                ):
                    yield from steps_of(held)
                    held = []
                held.append(span)
    yield from steps_of(held)
