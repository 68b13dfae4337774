"""Labels a program's findings by the measured gains of the edits that they lead to."""

import re
from dataclasses import dataclass

from benchmarks.real.edits import GENERAL
from benchmarks.real.program import Label

# A gain or loss under this share is within the noise of a trial.
NOISE = 0.03
LARGE_GAIN = 0.2
# An estimate is false if it is this many times the measured gain.
_OVERSTATED = 3
# A trial and the recorded run differ in length and in load, so a gain may pass a bound by this factor.
_BOUND_TOLERANCE = 1.25
_ANY_PROGRAM = (
    Label(
        r"^host/|^slow_steps/cpu: .*for a core",
        "machine",
        "the machine was busy, which is not the program's doing",
    ),
    Label(
        r"^(failed|died|stalled|mismatch|restarts|late_rank|imbalance|compile|regression|drift|memory_growth)/",
        "false",
        "each program is one eager process that ends well, and piles up neither work nor memory",
    ),
)


@dataclass(frozen=True)
class Judgement:
    # `useful`, `useless`, `false`, `machine` or `unlabelled`.
    label: str
    reason: str
    made_it_slower: bool = False
    # Whether the advice gained more than the finding said that it could.
    beat_its_bound: bool = False


def heading(finding):
    return f"{finding['kind']}/{finding['subject'] or ''}: {finding['title']}"


def _matches(pattern, *texts):
    return bool(pattern) and any(re.search(pattern, text or "") for text in texts)


def advised_edits(finding, program):
    """The edits that do what the finding says. The driver's own come before the general ones."""
    own = (*program.edits, *program.on_advice)
    for edits in (own, GENERAL):
        if by_subject := [edit for edit in edits if finding["subject"] in edit.subjects]:
            return by_subject
    return [edit for edit in dict.fromkeys((*own, *GENERAL)) if _matches(edit.advice, finding["advice"])]


def edits_at_its_place(finding, program):
    """The edits of the place that a finding names. A remedy stands or falls by its own advice."""
    if finding["kind"] in ("waste", "start_up"):
        return []
    texts = (finding["title"], finding["advice"], finding["site"], finding["blamed"])
    return [edit for edit in (*program.edits, *program.on_advice) if _matches(edit.place, *texts)]


def declared_label(finding, program):
    labels = (*program.labels, *_ANY_PROGRAM)
    return next((label for label in labels if re.search(label.pattern, heading(finding))), None)


def edits_for(finding, program):
    if declared_label(finding, program):
        return []
    return list(dict.fromkeys((*advised_edits(finding, program), *edits_at_its_place(finding, program))))


def judge(finding, program, gains):
    if declared := declared_label(finding, program):
        return Judgement(declared.label, f"model-labelled: {declared.reason}")
    edits = edits_for(finding, program)
    measured = {edit.name: gains[edit.name] for edit in edits if edit.name in gains}
    said = [
        f"{edit.name} {gains[edit.name]:+.0%}" if edit.name in gains else f"{edit.name} not measured"
        for edit in edits
    ]
    reason = ", ".join(said) or "no edit follows it"
    advised = [measured[edit.name] for edit in advised_edits(finding, program) if edit.name in measured]
    if advised and min(advised) <= -NOISE:
        return Judgement("false", reason, made_it_slower=True)
    is_estimate = finding["kind"] == "waste" and not finding.get("share_is_bound")
    if advised and is_estimate and (finding["share"] or 0) > _OVERSTATED * max(*advised, NOISE):
        return Judgement("false", f"{reason}, against an estimate of {finding['share']:.0%}")
    if (
        advised
        and finding.get("share_is_bound")
        and max(advised) > _BOUND_TOLERANCE * finding["share"] + NOISE
    ):
        return Judgement("useful", f"{reason}, above a bound of {finding['share']:.0%}", beat_its_bound=True)
    if measured and max(measured.values()) >= NOISE:
        return Judgement("useful", reason)
    return Judgement("useless" if edits and len(measured) == len(edits) else "unlabelled", reason)


def names_a_large_gain(summary, program, gains):
    """Whether a finding or the verdict names a large gain's place or edit. None if there is no such gain."""
    large = [
        edit
        for edit in (*program.edits, *program.on_advice, *GENERAL)
        if gains.get(edit.name, 0) >= LARGE_GAIN
    ]
    if not large:
        return None
    led_to = {edit for finding in summary["findings"] for edit in edits_for(finding, program)}
    # With findings, the verdict repeats the first of them.
    verdict = () if summary["findings"] else (summary["verdict"], summary["advice"])
    return any(edit in led_to or _matches(edit.place, *verdict) for edit in large)
