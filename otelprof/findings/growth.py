"""Subtracts some steps from others: those before and after a change, or one rank's and the others'."""

from collections.abc import Mapping
from dataclasses import dataclass

from otelprof.findings import wording
from otelprof.findings.sums import duration, without_pauses
from otelprof.model.rows import Row, total
from otelprof.model.site import function_of, shown

# The phases that are causes too.
_CAUSES = ("data", "gc", "compile", "collective")


def own_phases(row: Row) -> dict[str, float]:
    """Of one step, without its waits for the host, which are taken to be spread evenly."""
    share = 1 - row.waited_ns / max(row.time_ns, 1)
    return {phase: share * time for phase, time in without_pauses(row.means(row.phases_ns)).items()}


def largest_rise(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[str, float]:
    rises = ((key, time - before.get(key, 0)) for key, time in after.items())
    return max(rises, key=lambda each: each[1], default=("", 0))


def _sites(row: Row) -> dict[str, float]:
    lines = (line for line in row.lines if not line.thread and line.phase != "collective")
    return row.means(total({line.site: line.time_ns} for line in lines))


def _functions(sites: Mapping[str, float]) -> dict[str, float]:
    return total({function_of(site): time} for site, time in sites.items())


@dataclass(frozen=True)
class Growth:
    """Where the second of two sums spends more. What accounts for too little of that is left empty."""

    phase: str
    time: float
    site: str
    op: str
    # How many times as large its inputs are, if that can explain it. Otherwise 0.
    inputs: float

    @classmethod
    def between(cls, before: Row, after: Row, only: str = "") -> "Growth":
        """With `only`, it is about that phase, though others may have grown more."""
        phases, old, new = own_phases(after), _sites(before), _sites(after)
        phase, time = largest_rise(own_phases(before), {only: phases[only]} if only else phases)
        if only:
            # The other phases' lines have grown with them, so only lines that are new count.
            new = {site: each for site, each in new.items() if each > 2 * old.get(site, 0)}
        function, in_function = largest_rise(_functions(old), _functions(new))
        site, _ = largest_rise(old, {key: each for key, each in new.items() if function_of(key) == function})
        ops = (
            {op: ns / row.counts.get("ops", 1) for op, ns in row.ops_ns.items()} for row in (before, after)
        )
        op, in_op = largest_rise(*ops) if before.ops_ns and not only else ("", 0)
        inputs = (
            after.size / before.size if before.size and phase in ("forward", "backward", "no_grad") else 0
        )
        has_site = in_function > 0.4 * time and phase not in ("gc", "collective")
        return cls(phase, time, site * has_site, op * (in_op > 0.4 * time), inputs * (inputs > 1.1))

    @property
    def subject(self) -> str:
        return function_of(self.site) if self.site and self.phase not in _CAUSES else self.phase

    def describe(self) -> str:
        site, op = f", at {shown(self.site)}" * bool(self.site), f", in {self.op}" * bool(self.op)
        inputs = f", with inputs {self.inputs:.1f} times as large" * bool(self.inputs)
        return f"{duration(self.time)} more {wording.in_phase(self.phase)}{site}{op}{inputs}"

    def advice(self, otherwise: str) -> str:
        cause = "input" if self.inputs else self.phase
        return wording.ADVICE[cause] if cause in ("input", *_CAUSES) else otherwise
