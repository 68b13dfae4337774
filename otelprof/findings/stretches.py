"""Subtracts one stretch of steps from another: before and after a change, or one rank and the others."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from otelprof._native import CAUSE_ADVICE
from otelprof.findings.sums import duration, per_step, total, without_pauses
from otelprof.model.history import Period
from otelprof.model.totals import UsualSteps, function_of

# The phases that are causes too.
_CAUSES = ("data", "gc", "compile", "collective")


@dataclass(frozen=True)
class Stretch:
    """Means for one step."""

    phases: Mapping[str, float]
    sites: Mapping[str, float]
    ops: Mapping[str, float] = field(default_factory=dict)
    waits: Mapping[str, float] = field(default_factory=dict)
    elements: float = 0
    cpu: float = 0

    @classmethod
    def of_periods(cls, periods: Sequence[Period]) -> "Stretch":
        steps = sum(each.steps for each in periods)
        return cls(
            without_pauses(per_step((each.phases_ns for each in periods), steps)),
            per_step((each.sites_ns for each in periods), steps),
            per_step((each.ops_ns for each in periods), sum(each.recorded for each in periods)),
            per_step((each.waits_ns for each in periods), steps),
            sum(each.elements for each in periods) / steps,
            sum(each.cpu_ns for each in periods) / steps,
        )

    @classmethod
    def of_usual(cls, usual: Iterable[UsualSteps]) -> "Stretch":
        usual = list(usual)
        steps = sum(each.steps for each in usual)
        lines = (
            line for each in usual for line in each.lines if not line.thread and line.phase != "collective"
        )
        ops = ({name: op.self_ns + op.gpu_ns for name, op in each.ops.items()} for each in usual)
        return cls(
            without_pauses(per_step((each.phases_ns for each in usual), steps)),
            per_step(({line.site: line.time_ns} for line in lines), steps),
            per_step(ops, sum(each.sampled for each in usual)),
        )


def largest_rise(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[str, float]:
    return max(
        ((key, time - before.get(key, 0)) for key, time in after.items()),
        key=lambda each: each[1],
        default=("", 0),
    )


@dataclass(frozen=True)
class Growth:
    """Where the second of two stretches spends more. What accounts for too little of that is left empty."""

    phase: str
    time: float
    site: str
    op: str
    # How many times as large its inputs are.
    inputs: float

    @classmethod
    def between(cls, before: Stretch, after: Stretch, only: str = "") -> "Growth":
        """With `only`, it is about that phase, though others may have grown more."""
        phase, time = largest_rise(before.phases, {only: after.phases[only]} if only else after.phases)
        if only:
            # The other phases' lines have grown with them, so only lines that are new count.
            sites = {site: each for site, each in after.sites.items() if each > 2 * before.sites.get(site, 0)}
            after = Stretch(after.phases, sites)
        function, in_function = largest_rise(_by_function(before.sites), _by_function(after.sites))
        site, _ = largest_rise(
            before.sites, {key: each for key, each in after.sites.items() if function_of(key) == function}
        )
        op, in_op = largest_rise(before.ops, after.ops) if before.ops else ("", 0)
        return cls(
            phase,
            time,
            site if in_function > 0.4 * time else "",
            op if in_op > 0.4 * time else "",
            after.elements / before.elements if before.elements and after.elements else 1,
        )

    @property
    def subject(self) -> str:
        return function_of(self.site) if self.site and self.phase not in _CAUSES else self.phase

    @property
    def _has_larger_inputs(self) -> bool:
        return self.inputs > 1.1 and self.phase in ("forward", "backward", "no_grad")

    def describe(self) -> str:
        place = {"other": "outside the model", "gc": "in Python's garbage collector"}.get(
            self.phase, f"in {self.phase}"
        )
        site = f", at {self.site}" if self.site and self.phase not in ("gc", "collective") else ""
        inputs = f", with inputs {self.inputs:.1f} times as large" if self._has_larger_inputs else ""
        return f"{duration(self.time)} more {place}{site}{f', in {self.op}' if self.op else ''}{inputs}"

    def advice(self, otherwise: str) -> str:
        if self._has_larger_inputs:
            return CAUSE_ADVICE["input"]
        return CAUSE_ADVICE[self.phase] if self.phase in _CAUSES else otherwise


def _by_function(sites: Mapping[str, float]) -> dict[str, float]:
    return total({function_of(site): time} for site, time in sites.items())
