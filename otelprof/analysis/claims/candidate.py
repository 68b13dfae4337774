"""A finding, and the rows of the account that it claims."""

from msgspec import Struct, structs

from otelprof.tables.devices import Longest
from otelprof.tables.site import NO_SITE, Site

# The parts of a row's time. A longer tuple is a part of each that it begins with.
Part = tuple[str, ...]
# All but the waits for the host.
OWN: Part = ("own",)
DEVICE_IDLE: Part = (*OWN, "device_idle")
# What products take beyond their time in 16 bits.
PRECISION: Part = (*OWN, "ops", "precision")
# Of the time in collectives: what the data takes, and what other ranks' lateness adds.
TRANSFER: Part = (*OWN, "transfer")
WAITING: Part = (*OWN, "waiting")


def host_wait(reason: str) -> Part:
    return "host", reason


class Selection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A set of rows of the account. A field at its default selects all."""

    # Ranks run side by side, so only a claim that sets some ranks against the others names them.
    ranks: tuple[int, ...] = ()
    name: str = ""
    # The first and the last.
    steps: tuple[int, int] | None = None
    outcome: str | None = None
    phases: tuple[str, ...] = ()
    function: Site = NO_SITE
    part: Part = OWN


class Claim(Struct):
    rows: Selection
    # The part of those rows' time that mending would save.
    time_ns: float
    # The rank on which that was measured.
    rank: int = 0


class Finding(Struct, kw_only=True):
    """One thing that is wrong with a run, and what to do about it."""

    kind: str
    # One sentence with figures.
    title: str
    advice: str
    # What mending it would save, as a share of the run after start-up, if that can be measured.
    share: float | None = None
    # The share is only the most that could be saved.
    share_is_bound: bool = False
    # The first and the last.
    steps: tuple[int, int] | None = None
    ranks: list[int] = []
    trace_id: str | None = None
    # What it blames: a cause, a phase, a function or a setting.
    subject: str = ""
    site: Site | None = None
    # Of its best evidence, within that trace if it was kept.
    interval_unix_ns: tuple[int, int] | None = None
    # Of the steps that it is about, and of the op or kernel that it names. Each may be empty.
    step_name: str = ""
    blamed: str = ""


class Candidate(Finding, kw_only=True):
    """What a detector has found. It gets its share once its claims have been set against the others'."""

    claims: list[Claim] = []
    # The same moments as other ranks have them. They keep other findings off those rows, and save no more.
    mirrors: list[Claim] = []
    # What the title says that the fault costs, over the whole run. It may be more than can be saved.
    stated_ns: float | None = None
    # Set if the title is to end with the gain for a step: the number of those steps, and the time of each.
    gain_of: tuple[int, float] | None = None
    # Findings with one name here have been set against each other by their detector, and do not overlap.
    group: str = ""
    # If it claims time outside steps: all the time of that sort, which then counts in what shares are of.
    outside_steps_ns: float = 0
    # The finding is left out if it would save less.
    least_ns: float = 0
    # 0 if it has ended the run.
    ends_run_in_ns: float | None = None
    # The finding claims nothing, and is not expected to cost time either.
    is_minor: bool = False
    # The kind and the subject of a finding that this one includes, and that is then left out.
    includes: tuple[str, str] | None = None

    @property
    def claimed_ns(self) -> float:
        return sum(claim.time_ns for claim in self.claims)

    def scaled(self, factor: float) -> "Candidate":
        """With every claim multiplied by the factor."""
        claims, mirrors = (
            [structs.replace(claim, time_ns=factor * claim.time_ns) for claim in own]
            for own in (self.claims, self.mirrors)
        )
        outside_ns = max(factor, 1) * self.outside_steps_ns
        return structs.replace(self, claims=claims, mirrors=mirrors, outside_steps_ns=outside_ns)

    def shown_by(self, evidence: Longest) -> "Candidate":
        start, end = evidence.start_unix_ns, evidence.end_unix_ns
        if end <= start:
            return self
        return structs.replace(self, trace_id=evidence.trace_id or None, interval_unix_ns=(start, end))

    def published(self) -> Finding:
        return Finding(**{name: getattr(self, name) for name in Finding.__struct_fields__})


def spread(time_ns: float, rows: Selection, weights: dict[str, float], rank: int) -> list[Claim]:
    """Claims that time in these phases of the rows, by their weights."""
    weights = {phase: weight for phase, weight in weights.items() if weight > 0}
    if not weights:
        return [Claim(rows, time_ns, rank)]
    whole = sum(weights.values())
    return [
        Claim(structs.replace(rows, phases=(phase,)), time_ns * weight / whole, rank)
        for phase, weight in weights.items()
    ]
