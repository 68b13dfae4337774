"""The kept steps that a page has room for, as columns. `page/src/data.ts` has the same types."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from otelprof.ingest.stored import traces
from otelprof.ingest.stored.traces import Node
from otelprof.tables.process import Process
from otelprof.views import tracks

_MAX_TIMELINES = 300
_MAX_BYTES = 4_000_000
_MAX_SPANS_A_STEP = 40_000
# These two keep a report within seconds, however many traces a run has left.
_BYTES_TO_INDEX = 300 * 2**20
_BYTES_TO_DECODE = 80 * 2**20
_MAX_TEXT = 2000
# The page shows these in other ways, or they differ for every span and would fill it.
_UNLISTED = ("otelprof.kind", "otelprof.self_time_ns", "thread.id", "pytorch.sequence_number", "kineto.")


class Timeline(Struct):
    """Times are in nanoseconds from the step's start. The first span is the step."""

    trace_id: str
    process: int
    step_name: str
    number: int
    start_unix_us: int
    # The spans that have been left out of its trace.
    folded: int
    tracks: list[str]
    # The step is its own.
    parent: list[int]
    track: list[int]
    depth: list[int]
    start: list[int]
    duration: list[int]
    self_time: list[int]
    # Indices into the texts. Those of `details` are pairs of a key and a value.
    name: list[int]
    kind: list[int]
    details: list[int]


class Timelines:
    def __init__(self) -> None:
        self.steps: list[Timeline] = []
        self.texts: dict[str, int] = {}
        self.details: dict[tuple[int, ...], int] = {}
        self._bytes = self._decoded = 0

    def read(
        self, files: Sequence[Process], order: Sequence[int], wanted: Sequence[str], left_out: list[str]
    ) -> None:
        """The traces that are `wanted` come first, and then some from all parts of each process's run."""
        index, is_whole = _index(files, order)
        by_process = defaultdict(list)
        for key in index:
            by_process[key[0]].append(key)
        rank_of = {trace_id: place for place, trace_id in enumerate(dict.fromkeys(wanted))}
        first = sorted((key for key in index if key[1] in rank_of), key=lambda key: rank_of[key[1]])
        others = itertools.chain.from_iterable(itertools.zip_longest(*map(_spread, by_process.values())))
        shown = 0
        for process, trace_id in dict.fromkeys([*first, *filter(None, others)]):
            if self._is_full:
                break
            shown += 1
            for _, step in traces.steps_of(self._spans(index[process, trace_id], trace_id)):
                if not self._is_full:
                    self._add(process, trace_id, step, left_out)
        if shown < len(index) or not is_whole or self._is_full:
            count = f"{len(index):,}" if is_whole else f"over {len(index):,}"
            left_out.append(
                f"The timelines are from {shown:,} of {count} kept traces: the slow and failed steps first. "
                "“otelprof export --format perfetto” writes them all."
            )

    @property
    def _is_full(self) -> bool:
        return (
            len(self.steps) >= _MAX_TIMELINES
            or self._bytes >= _MAX_BYTES
            or self._decoded >= _BYTES_TO_DECODE
        )

    def _spans(self, lines: list[tuple[Path, int]], trace_id: str) -> Iterator[traces.Span]:
        for file, offset in lines:
            with open(file, "rb") as opened:
                opened.seek(offset)
                line = opened.readline()
            self._decoded += len(line)
            yield from (
                span for span in traces.spans_in(line, traces.Span, file) if span.trace_id == trace_id
            )

    def _text(self, value: object) -> int:
        text = (", ".join(map(str, value)) if isinstance(value, list) else str(value))[:_MAX_TEXT]
        if (place := self.texts.get(text)) is None:
            place = self.texts[text] = len(self.texts)
            self._bytes += len(text.encode()) + 3
        return place

    def _details(self, node: Node) -> int:
        key = tuple(
            [
                self._text(each)
                for pair in node.attributes.items()
                if not pair[0].startswith(_UNLISTED) and "tensor_id" not in pair[0]
                for each in pair
            ]
        )
        self._bytes += 0 if key in self.details else 4 * len(key) + 2
        return self.details.setdefault(key, len(self.details))

    def _add(self, process: int, trace_id: str, step: Node, left_out: list[str]) -> None:
        placed, number = tracks.lay_out(step), _integer(step, "otelprof.step.number")
        if len(placed) > _MAX_SPANS_A_STEP:
            left_out.append(
                f"Step {number} shows its longest {_MAX_SPANS_A_STEP:,} of {len(placed):,} spans."
            )
            longest = sorted(range(len(placed)), key=lambda at: placed[at].node.start - placed[at].node.end)
            placed = [placed[at] for at in sorted({0, *longest[:_MAX_SPANS_A_STEP]})]
        own = placed[0].track
        order = sorted(
            {each.track for each in placed}, key=lambda track: (track != own, track.on_device, track)
        )
        place_of = {track: place for place, track in enumerate(order)}
        nodes = [each.node for each in placed]
        index_of = {id(node): at for at, node in enumerate(nodes)}
        parents = {id(child): index_of[id(node)] for node in nodes for child in node.children}
        backward = {each.track.name for each in placed if each.node.name.startswith("autograd::engine::")}
        roles = dict.fromkeys(backward, "autograd's ") | {own.name: "the step's "}
        timeline = Timeline(
            trace_id=trace_id,
            process=process,
            step_name=step.name,
            number=number,
            start_unix_us=step.start // 1000,
            folded=sum(_integer(node, "otelprof.folded.spans") for node in nodes),
            tracks=[roles.get(track.name, "") + track.label for track in order],
            parent=[parents.get(id(node), 0) for node in nodes],
            track=[place_of[each.track] for each in placed],
            depth=[each.depth for each in placed],
            start=[node.start - step.start for node in nodes],
            duration=[node.end - node.start for node in nodes],
            self_time=[_integer(node, "otelprof.self_time_ns") for node in nodes],
            name=[self._text(node.name) for node in nodes],
            kind=[self._text(node.kind) for node in nodes],
            details=list(map(self._details, nodes)),
        )
        self._bytes += len(msgspec.json.encode(timeline))
        self.steps.append(timeline)


def _integer(node: Node, key: str) -> int:
    """0 if the attribute is missing or damaged."""
    value = node.attributes.get(key)
    return value if isinstance(value, int) else 0


def _index(
    files: Sequence[Process], order: Sequence[int]
) -> tuple[dict[tuple[int, str], list[tuple[Path, int]]], bool]:
    """By process and trace id, the lines that hold its spans. It also says whether all files were read."""
    index: dict[tuple[int, str], list[tuple[Path, int]]] = defaultdict(list)
    owners = {file: process for process in reversed(order) for file in files[process].tables.trace_files()}
    size = 0
    for file in reversed(owners):
        if size >= _BYTES_TO_INDEX:
            return index, False
        for offset, line in traces.lines_of(file):
            size += len(line)
            for trace_id in dict.fromkeys(
                span.trace_id for span in traces.spans_in(line, traces.SpanId, file)
            ):
                index[owners[file], trace_id].append((file, offset))
    return index, True


def _spread(keys: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """In an order whose every beginning is spread evenly: that of the indices with their bits reversed."""
    return [key for _, key in sorted((f"{at:032b}"[::-1], key) for at, key in enumerate(reversed(keys)))]
