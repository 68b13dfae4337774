"""Lays a step's spans out on tracks: one for each thread, and one for each stream of a GPU."""

from collections import defaultdict
from typing import NamedTuple

from otelprof.ingest.stored.traces import Node


class Track(NamedTuple):
    on_device: bool
    name: str
    # Spans that overlap without nesting go to further lanes.
    lane: int = 0

    @property
    def label(self) -> str:
        return f"{self.name}, lane {self.lane + 1}" if self.lane else self.name


class Placed(NamedTuple):
    node: Node
    track: Track
    depth: int


def _track_of(node: Node) -> Track:
    found = node.attributes
    if "pytorch.gpu.stream" in found or "pytorch.gpu.device" in found:
        return Track(
            True, f"GPU {found.get('pytorch.gpu.device', '?')} stream {found.get('pytorch.gpu.stream', '?')}"
        )
    # torch.profiler repeats the host's ranges on the device, where their work ran.
    if str(found.get("kineto.category")).startswith(("gpu_", "cuda_sync")):
        return Track(True, "ranges on the GPU")
    return Track(False, f"thread {found.get('thread.id', '?')}", int(bool(found.get("pytorch.async"))))


def lay_out(step: Node) -> list[Placed]:
    """In order of start, the step first. On each track, spans nest."""
    nodes = [step]
    for node in nodes:
        nodes += node.children
    # The ends of the spans that are open on each track, outermost first.
    open_ends: dict[Track, list[int]] = defaultdict(list)
    placed = []
    # The sort is stable, so a parent stays ahead of a child that has the same times.
    for node in [step, *sorted(nodes[1:], key=lambda each: (each.start, -each.end))]:
        track = _track_of(node)
        while True:
            ends = open_ends[track]
            while ends and ends[-1] <= node.start and ends[-1] < node.end:
                ends.pop()
            if not ends or node.end <= ends[-1]:
                break
            track = track._replace(lane=track.lane + 1)
        placed.append(Placed(node, track, len(ends)))
        ends.append(node.end)
    return placed
