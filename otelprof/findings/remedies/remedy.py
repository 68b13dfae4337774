"""What the remedies share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from otelprof.findings.calls import Call
from otelprof.findings.work import Work
from otelprof.model.site import shown

NUMERICS = "This changes the numerics."


class Saving(NamedTuple):
    """The parts of a call's work and of its launches that a change would save."""

    call: Call
    work: float
    launch: float = 0


@dataclass
class Remedy:
    subject: str
    # What usual steps do, as the rest of a sentence. `{at}` stands for the line.
    does: str
    advice: str
    savings: list[Saving]
    # The call whose line is to change. By default, that of the forward pass which saves most.
    blamed: Call | None = None
    # What it saves apart from ops, by phase, and on the device.
    more_ns: dict[str, float] = field(default_factory=dict)
    more_work_ns: float = 0
    # A change that takes effort, or that may not be possible, is named only from this share of a step.
    least_share: float = 0
    # See `Found`. By default, the phase in which it saves most.
    place: str = ""


def at(call: Call) -> str:
    site, library = shown(call.row.site), shown(call.row.library_site)
    if site and library:
        return f" at {library}, called from {site}"
    return f" at {site or library}" if site or library else f" in {call.module}" * bool(call.module)


def down_to(call: Call, time: float) -> float:
    """The part of its work that goes if it took this long."""
    return min(max(1 - time / call.work, 0), 1) if call.work else 0


def with_fewer_tokens(work: Work, calls: Iterable[Call], saved: float) -> list[Saving]:
    """A product reads its weights however few tokens there are."""

    def scaling(call: Call) -> float:
        compute = work.compute_ns(call)
        return compute / (compute + work.memory_ns(call)) if call.is_product else 1

    return [Saving(call, saved * scaling(call)) for call in calls]


def uses_transformers(work: Work) -> bool:
    return any("/transformers/" in call.row.library_site for call in work.calls)
