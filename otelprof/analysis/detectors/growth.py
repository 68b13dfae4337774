"""Subtracts some steps from others: those before and after a change, or one rank's and the others'."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from msgspec import structs

from otelprof.analysis import edits, wording
from otelprof.analysis.claims.candidate import Claim, Selection, spread
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import Row, total, without_pauses
from otelprof.tables.site import NO_SITE, Site

_Key = TypeVar("_Key")
# The phases that are causes too.
_CAUSES = ("data", "gc", "compile", "collective")
# A line or an op is named if it accounts for this share of the growth.
_MOSTLY = 0.4
# An op that took next to no time before is named for this share.
_PARTLY = 0.1
# The phases whose time does not follow a step's inputs or its calls of a model.
_FIXED = ("optimizer", "compile")
# Smaller ratios of work are not worth a mention.
_LEAST_RATIO = 1.1


def own_phases(row: Row) -> dict[str, float]:
    """Of one step, without its waits for the host."""
    share = row.own_share
    return {phase: share * time for phase, time in without_pauses(row.means(row.phases_ns)).items()}


def _rises(before: Mapping[_Key, float], after: Mapping[_Key, float]) -> dict[_Key, float]:
    return {key: time - before.get(key, 0) for key, time in after.items()}


def largest_rise(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[str, float]:
    return max(_rises(before, after).items(), key=lambda item: item[1], default=("", 0))


def own_rises(before: Row, after: Row) -> dict[str, float]:
    """By phase, for one step. What waits for the host have grown by is taken out evenly."""
    more_waiting = after.waited_ns / max(after.steps, 1) - before.waited_ns / max(before.steps, 1)
    rises = _rises(*(without_pauses(row.means(row.phases_ns)) for row in (before, after)))
    return {
        phase: rise - more_waiting * after.phases_ns[phase] / max(after.time_ns, 1)
        for phase, rise in rises.items()
    }


def _ratio(before: float, after: float) -> float:
    return after / before if before else 0


def calls_ratio(before: Row, after: Row) -> float:
    """How many times as often the later steps call a model. 0 if that is not known."""
    return _ratio(*(row.model_calls / max(row.steps, 1) for row in (before, after)))


def rises_from_work(before: Row, after: Row) -> dict[str, float]:
    """The part of `own_rises` that more calls, more tokens or larger inputs can explain."""
    amounts = [
        [
            amount / max(row.steps, 1)
            for amount in (row.elements, row.output_tokens, row.input_tokens, row.context_tokens)
        ]
        for row in (before, after)
    ]
    work = max(1, calls_ratio(before, after), *map(_ratio, *amounts))
    old = own_phases(before)
    # No common layer's time grows faster than attention's, which is the square of its input.
    return {
        phase: min(rise, (work**2 - 1) * old.get(phase, 0))
        for phase, rise in own_rises(before, after).items()
        if rise > 0 and phase not in _FIXED
    }


def _sites(row: Row, loops: set[Site]) -> dict[Site, float]:
    """Without the lines that only call a library's loop or its loader, which have nothing to edit."""
    lines = (
        line
        for line in row.lines
        if not (line.thread or line.phase == "collective" or edits.only_asks_for_a_batch(line))
        and not (line.site in loops and line.phase in ("other", "data") and not line.in_model)
    )
    return row.means(total({line.site: line.time_ns} for line in lines))


def _grown_line(before: Row, after: Row, only_new: bool) -> tuple[Site, float]:
    """The line that has grown most in the function that has, and the growth of that function."""
    loops = edits.lines_that_train(before) | edits.lines_that_train(after)
    old, new = _sites(before, loops), _sites(after, loops)
    if only_new:
        new = {site: time for site, time in new.items() if time > 2 * old.get(site, 0)}
    old_by_function = total({site.whole_function: time} for site, time in old.items())
    new_by_function = total({site.whole_function: time} for site, time in new.items())
    functions = _rises(old_by_function, new_by_function)
    if not functions:
        return NO_SITE, 0
    function = max(functions, key=functions.__getitem__)
    lines = {site: rise for site, rise in _rises(old, new).items() if site.whole_function is function}
    return max(lines, key=lines.__getitem__), functions[function]


def _ops(row: Row) -> dict[str, float]:
    return {op: time / max(row.steps_with("ops"), 1) for op, time in row.ops_ns.items()}


def _grown_op(before: Row, after: Row, only_new: bool) -> tuple[str, float]:
    old, new = _ops(before), _ops(after)
    if only_new:
        new = {op: time for op, time in new.items() if time > 2 * old.get(op, 0)}
    op, rise = largest_rise(old, new) if old else ("", 0)
    # Few steps have their ops, and a wait for the host may have fallen within any one op.
    rise -= after.waited_ns / max(after.steps, 1)
    # The op around a backward node runs that node's hooks.
    return op.replace("autograd::engine::evaluate_function: ", "the hooks of "), rise


@dataclass(frozen=True)
class Growth:
    """Where the second of two sums spends more. What accounts for too little of that is left empty."""

    phase: str
    # What that phase has grown by on the chart, where it includes waits for the host.
    time: float
    site: Site
    op: str
    # What that op has grown by, if it is only a part.
    op_time: float
    # How many times as large its inputs are, if that can explain it. Otherwise 0.
    inputs: float
    # The same for the number of their calls of a model.
    calls: float
    # By phase, without waits for the host.
    rises: dict[str, float]

    @classmethod
    def between(
        cls, before: Row, after: Row, only: str = "", recorded: tuple[Row, Row] | None = None
    ) -> "Growth":
        """With `only`, it is about that phase, though others may have grown more.

        `recorded` are sums of like steps, for their ops.
        """
        rises = {phase: rise for phase, rise in own_rises(before, after).items() if only in ("", phase)}
        phase, rise = largest_rise({}, rises)
        # With `only`, the other phases' lines have grown with them, so only lines that are new count.
        site, in_function = _grown_line(before, after, only_new=bool(only))
        op, in_op = _grown_op(*recorded or (before, after), only_new=bool(only))
        if in_op <= _MOSTLY * rise:
            op, in_op = _grown_op(*recorded or (before, after), only_new=True)
        inputs = (
            after.size / before.size if before.size and phase in ("forward", "backward", "no_grad") else 0
        )
        calls = calls_ratio(before, after) if phase not in _FIXED else 0
        shown = _rises(before.means(before.phases_ns), after.means(after.phases_ns))
        return cls(
            phase=phase,
            time=shown[phase] if shown.get(phase, 0) > 0 else rise,
            site=site if in_function > _MOSTLY * rise and phase not in ("gc", "collective") else NO_SITE,
            op=op if in_op > _PARTLY * rise else "",
            op_time=in_op if in_op <= _MOSTLY * rise else 0,
            inputs=inputs if inputs > _LEAST_RATIO else 0,
            calls=calls if calls > _LEAST_RATIO else 0,
            rises=rises,
        )

    @property
    def subject(self) -> str:
        return str(self.site.whole_function) if self.site and self.phase not in _CAUSES else self.phase

    def describe(self) -> str:
        text = f"{duration(self.time)} more {wording.in_phase(self.phase)}"
        if self.site:
            text += f", at {self.site}"
        if self.op:
            text += f", {duration(self.op_time)} of it in {self.op}" if self.op_time else f", in {self.op}"
        if self.calls:
            text += f", with {self.calls:.1f} times as many calls of the model"
        elif self.inputs:
            text += f", with inputs {self.inputs:.1f} times as large"
        return text

    def advice(self, process: Process, otherwise: str) -> str:
        return wording.on_cause(self.phase, process) if self.phase in _CAUSES else otherwise

    def claims(self, time_ns: float, rows: Selection, rank: int) -> list[Claim]:
        """Claims `time_ns` in the phases of these rows that have grown."""
        claims = spread(time_ns, rows, self.rises, rank)
        for claim in claims:
            if claim.rows.phases == (self.phase,):
                claim.rows = structs.replace(claim.rows, function=self.site.whole_function)
        return claims
