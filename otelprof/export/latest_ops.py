"""Keeps the ops of the latest usual steps, and looks for waste in them."""

import re
import threading
import time
import zlib
from collections.abc import Iterator

import msgspec

from otelprof.findings.calls import MAX_STEPS
from otelprof.findings.kinds import waste
from otelprof.model.costs import Costs
from otelprof.model.finding import Found
from otelprof.model.history import Histories
from otelprof.model.report import Report
from otelprof.model.rows import OpRow

_MAX_NAMES = 8
# Of one name, unless its latest step has more. The engine makes pieces of about 256 KiB.
_MAX_PIECES = 32
_CPU_SHARE = 0.0005
_HEAD = re.compile(rb'\{"name":("(?:[^"\\]|\\.)*"),"number":(-?\d+),"outcome":"(\w*)"')


class LatestOps:
    """One thread adds, and another calls `update`."""

    def __init__(self) -> None:
        self.costs: dict[str, Costs] = {}
        self._findings: dict[str, list[Found]] = {}
        self._lock = threading.Lock()
        # By name, and then by the step's number and whether it was usual. The pieces are compressed.
        self._pieces: dict[str, dict[tuple[int, bool], list[bytes]]] = {}
        # A name's figures are made again for a new recorded step, and whenever its count of steps doubles.
        self._seen: dict[str, tuple[object, ...]] = {}
        self._due = 0.0

    @property
    def findings(self) -> list[Found]:
        return [each for own in self._findings.values() for each in own]

    def add(self, piece: bytes) -> None:
        """It holds rows of one step."""
        if not (head := _HEAD.match(piece)):
            return
        name, is_usual = msgspec.json.decode(head[1]), not head[3]
        with self._lock:
            if name not in self._pieces and len(self._pieces) >= _MAX_NAMES:
                return
            steps = self._pieces.setdefault(name, {})
            if is_usual or not any(usual for _, usual in steps):
                steps.setdefault((int(head[2]), is_usual), []).append(zlib.compress(piece, 1))
            while len(steps) > MAX_STEPS or (len(steps) > 1 and sum(map(len, steps.values())) > _MAX_PIECES):
                del steps[next(iter(steps))]

    def update(self, report: Report, histories: Histories, last: bool) -> bool:
        """Whether anything has changed."""
        if not last and time.monotonic() < self._due:
            return False
        with self._lock:
            pieces = {
                name: [each for own in steps.values() for each in own] for name, steps in self._pieces.items()
            }
        began, seen = time.thread_time(), dict(self._seen)
        process = report.as_process("", finished=False)
        for name in pieces.keys() & report.totals.steps.keys():
            count = report.totals.steps[name].steps
            self._seen[name] = pieces[name][-1], count if last else count.bit_length()
            if self._seen[name] != seen.get(name):
                recent = histories.recent(name)
                costs, self._findings[name] = waste.analyse(name, process, _rows(pieces[name]), recent)
                self.costs = self.costs | {name: costs} if costs else self.costs
        self._due = time.monotonic() + (time.thread_time() - began) / _CPU_SHARE
        return seen != self._seen


def _rows(pieces: list[bytes]) -> Iterator[OpRow]:
    for piece in pieces:
        yield from msgspec.json.Decoder(OpRow).decode_lines(zlib.decompress(piece))
