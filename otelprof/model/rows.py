"""The rows of a run's tables, as `native/session/rows.cpp` and `op_rows.cpp` write them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct

from otelprof.model.collectives import Sums, summed_collectives

# Phases that pass within a step, but are not its work.
PAUSES = ("eval", "checkpoint", "idle")
# Phases in which the model's ops run, or are launched.
COMPUTING = ("forward", "no_grad", "backward", "optimizer", "prefill", "decode", "graph")
# Outcomes whose time says nothing of a step. An untimed one has only its time on the host.
UNTIMED = ("start_up", "failed", "untimed")
_MAX_KEYS = 24
_Number = TypeVar("_Number", int, float)


class Line(Struct, array_like=True, gc=False):
    """The time for which stack samples found a thread at one line of the user's code."""

    site: str
    # The innermost line, if that is a library's.
    inner: str
    # Empty for the step's own. Another thread is sampled only while it holds the GIL.
    thread: str
    phase: str
    in_model: bool
    time_ns: int


class Row(Struct, gc=False, omit_defaults=True):
    """One step, or the sums of the steps from `number` to `last`. Such a row is coarse."""

    number: int
    name: str
    # 0 if it was not stored.
    end_unix_ns: int
    # Without evaluation, checkpoints and idle time.
    time_ns: int
    # Empty for a usual step and a coarse row. Otherwise one of `UNTIMED`, `warm_up`, or a slow step's cause.
    outcome: str = ""
    # Steps of different kinds differ by design.
    kind: tuple[int, ...] = ()
    phases_ns: dict[str, int] = {}
    cpu_ns: int = 0
    waits_ns: dict[str, int] = {}
    # These two are the least that was held.
    resident_bytes: int = 0
    device_bytes: int = 0
    # What the process's children held then, and did not share.
    children_bytes: int = 0
    # Of the model's inputs.
    elements: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    # Set if an epoch began, to the workers that were started for it.
    epoch_workers: int | None = None
    evaluated_a_loader: bool = False
    lines: list[Line] = []
    # The costliest, if its ops were recorded.
    ops_ns: dict[str, int] = {}
    # The line that most allocated more than it freed, if that was recorded.
    kept_bytes: dict[str, int] = {}
    collectives: list[Sums] = []
    # The part of its time in which its device was busy, and the host's speed did not matter.
    device_ns: int = 0
    # 0 for the late end of a step that has a row already.
    steps: int = 1
    # Only a coarse row has the rest. `counts` has its steps that recorded `ops`, and those with each pause.
    last: int | None = None
    longest_ns: int = 0
    typical_ns: float = 0
    counts: dict[str, int] = {}

    @property
    def last_number(self) -> int:
        return self.number if self.last is None else self.last

    @property
    def host_bytes(self) -> int:
        return self.resident_bytes + self.children_bytes

    @property
    def waited_ns(self) -> int:
        """What the host has cost it. A wait while its device is busy costs nothing."""
        return min(sum(self.waits_ns.values()), self.time_ns - self.device_ns)

    @property
    def own_ns(self) -> float:
        """The median time of a step, without that."""
        return self.typical_ns or (self.time_ns - self.waited_ns) / (self.steps or 1)

    @property
    def size(self) -> float:
        """The time of a generation follows from its output more than from its prompt."""
        return (self.output_tokens or self.input_tokens or self.elements) / (self.steps or 1)

    def means(self, sums: Mapping[str, int]) -> dict[str, float]:
        return {key: time / (self.steps or 1) for key, time in sums.items()}


class OpRow(Struct, gc=False):
    """A step's calls of one op that have the same inputs, module and line."""

    name: str
    number: int
    outcome: str
    op: str
    # The outermost op around it, which Python or autograd called.
    caller: str
    shapes: str
    dtypes: str
    # In a backward pass, these three are those of the forward op.
    module: str
    site: str
    library_site: str
    phase: str
    calls: int
    host_ns: int
    device_ns: int
    flops: int
    bytes: int
    # The types of its tensors' devices, as in `cuda cpu`. A trace file does not say.
    devices: str = ""
    # The backward node and the innermost range around it.
    backward_node: str = ""
    range: str = ""
    # Those that Python or autograd made.
    outer_calls: int = 0
    # With the ops that its `flops` and `bytes` cover. Those have 0 here.
    charged_calls: int = 0
    charged_host_ns: int = 0
    charged_device_ns: int = 0
    # The step's time in that phase.
    phase_ns: int = 0
    # Of its module's gradients, those that no optimizer needs: `all`, or only those of its `weights`.
    unused_gradients: str = ""

    @property
    def line(self) -> str:
        return self.library_site or self.site

    @property
    def called_by(self) -> str:
        return self.backward_node or self.caller


def total(tables: Iterable[Mapping[str, _Number]], most: int | None = None) -> dict[str, _Number]:
    """Largest first, and without zeros."""
    sums: dict[str, _Number] = defaultdict(int)
    for table in tables:
        for key, count in table.items():
            sums[key] += count
    return {key: count for key, count in sorted(sums.items(), key=lambda item: -item[1])[:most] if count > 0}


def summed(rows: Sequence[Row]) -> Row:
    lines: dict[tuple[str, str, str, bool], Line] = {}
    for line in (line for row in rows for line in row.lines):
        key = line.site, line.thread, line.phase, line.in_model
        if (own := lines.get(key)) is None:
            own = lines[key] = Line(line.site, line.inner, *key[1:], 0)
        own.time_ns += line.time_ns
    singles, coarse = [row for row in rows if row.last is None], [row for row in rows if row.last is not None]
    counts = {phase: sum(phase in row.phases_ns for row in singles) for phase in PAUSES}
    counts["ops"] = sum(bool(row.ops_ns) for row in singles)
    steps = sum(row.steps for row in rows)
    typical = len(singles) * statistics.median([row.own_ns for row in singles] or [0])
    return Row(
        rows[0].number,
        rows[0].name,
        max(row.end_unix_ns for row in rows),
        sum(row.time_ns for row in rows),
        phases_ns=total(row.phases_ns for row in rows),
        cpu_ns=sum(row.cpu_ns for row in rows),
        waits_ns=total(row.waits_ns for row in rows),
        resident_bytes=min((row.resident_bytes for row in rows if row.resident_bytes), default=0),
        device_bytes=min((row.device_bytes for row in rows if row.device_bytes), default=0),
        children_bytes=min(row.children_bytes for row in rows),
        elements=sum(row.elements for row in rows),
        input_tokens=sum(row.input_tokens for row in rows),
        output_tokens=sum(row.output_tokens for row in rows),
        evaluated_a_loader=any(row.evaluated_a_loader for row in rows),
        lines=sorted(lines.values(), key=lambda line: -line.time_ns)[:_MAX_KEYS],
        ops_ns=total((row.ops_ns for row in rows), _MAX_KEYS),
        kept_bytes=next((row.kept_bytes for row in reversed(rows) if row.kept_bytes), {}),
        collectives=summed_collectives((row.steps, row.collectives) for row in rows),
        device_ns=sum(row.device_ns for row in rows),
        steps=steps,
        last=rows[-1].last_number,
        longest_ns=max(row.longest_ns or row.time_ns for row in rows),
        typical_ns=(typical + sum(row.steps * row.own_ns for row in coarse)) / max(steps, 1),
        counts=total([counts, *(row.counts for row in coarse)]),
    )
