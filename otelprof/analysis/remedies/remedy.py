"""What the remedies share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from otelprof.analysis.claims.candidate import Part
from otelprof.analysis.edits import edit_for
from otelprof.analysis.remedies.calls import Call
from otelprof.analysis.remedies.step_cost import StepCost
from otelprof.tables.site import NO_SITE, Site

NUMERICS = "This changes the numerics."


class Saving(NamedTuple):
    """The parts of a call's work and of its launches that a change could save at most."""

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
    # What it saves apart from ops, by phase.
    more_ns: dict[str, float] = field(default_factory=dict)
    # A change that takes effort, or that may not be possible, is named only from this share of a step.
    least_share: float = 0
    # The part of the account that it saves from, if a finding of another kind may claim the same.
    part: Part = ()
    # The line to edit, if that is not where the ops run.
    site: Site = NO_SITE
    # The change is to the code at the line, and not an option.
    is_rewrite: bool = False
    kind: str = "waste"


def at(call: Call) -> str:
    site, library = call.row.site, call.row.library_site
    if site and library:
        return f" at {library}, called from {site}"
    if site or library:
        return f" at {site or library}"
    return f" in {call.module}" if call.module else ""


def down_to(call: Call, time: float) -> float:
    """The part of its work that goes if it took this long."""
    return min(max(1 - time / call.work, 0), 1) if call.work else 0


def with_fewer_tokens(step: StepCost, calls: Iterable[Call], saved: float) -> list[Saving]:
    """A product reads its weights however few tokens there are."""

    def scaling(call: Call) -> float:
        compute = step.compute_ns(call)
        return compute / max(compute, step.memory_ns(call)) if call.is_product else 1

    return [Saving(call, saved * scaling(call)) for call in calls]


def uses_transformers(step: StepCost) -> bool:
    return any("/transformers/" in call.row.library_site.file for call in step.calls)


def with_trainers_option(remedy: Remedy, step: StepCost, change: str, caveat: str) -> Remedy:
    """Where a trainer has an option for the change, that option and its line replace the advice."""
    edit = edit_for(step.process, change)
    advice = f"{edit.instruction}." if edit.option else remedy.advice
    return replace(remedy, advice=f"{advice} {caveat}", site=edit.site if edit.option else NO_SITE)
