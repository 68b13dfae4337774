"""`waste`: usual steps do work that a known change would save."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from otelprof.findings import attribution, wording
from otelprof.findings.calls import Call
from otelprof.findings.remedies import REMEDIES
from otelprof.findings.remedies.remedy import Remedy, at
from otelprof.findings.sums import duration
from otelprof.findings.work import Work
from otelprof.model.costs import Costs
from otelprof.model.finding import Found
from otelprof.model.rows import OpRow, Row, total
from otelprof.model.run import Process

# A smaller gain is within the error of its estimate.
LEAST_SHARE, _LEAST_NS = 0.05, 1_000_000
_MOST_SHARE = 0.95


def analyse(
    name: str, process: Process, rows: Iterable[OpRow], recent: Sequence[Row]
) -> tuple[Costs | None, list[Found]]:
    """`rows` are the ops of the steps of this name."""
    work = Work(name, process, rows, recent)
    if not (work.calls and work.step_ns):
        return None, []
    # Without kernels, a GPU's times are known only where the steps follow one stream.
    if work.is_on_device and not work.has_kernels and work.idle is None:
        return None, []
    is_usual = name != "window" and not work.steps[0][0].outcome
    return attribution.costs(work), list(find(work)) if is_usual else []


def find(work: Work) -> Iterator[Found]:
    # The parts of each call's work and launches that no earlier remedy has saved.
    left: dict[Call, tuple[float, float]] = defaultdict(lambda: (1, 1))
    named: set[str] = set()
    for look in REMEDIES:
        remedies = list(look(work))
        while remedies:
            remedy = max(remedies, key=lambda each: _gain(work, each, left))
            remedies.remove(remedy)
            gain = _gain(work, remedy, left)
            if gain < max(max(LEAST_SHARE, remedy.least_share) * work.step_ns, _LEAST_NS):
                continue
            for call, part, launch in remedy.savings:
                left[call] = left[call][0] * (1 - part), left[call][1] * (1 - launch)
            # A finding is known by its subject, so only the best of each is named.
            if remedy.subject not in named:
                named.add(remedy.subject)
                yield _describe(work, remedy, gain)


def _gain(work: Work, remedy: Remedy, left: dict[Call, tuple[float, float]]) -> float:
    saved = remedy.more_work_ns + sum(call.work * part * left[call][0] for call, part, _ in remedy.savings)
    launches = sum(call.launch * part * left[call][1] for call, _, part in remedy.savings)
    return min(work.gain(saved, launches) + sum(remedy.more_ns.values()), _MOST_SHARE * work.step_ns)


def _describe(work: Work, remedy: Remedy, gain: float) -> Found:
    saved = {call: call.work * part + call.launch * launch for call, part, launch in remedy.savings}
    lines = total({call.line: time} for call, time in saved.items())
    blamed = remedy.blamed or max(saved, key=lambda call: (lines.get(call.line, 0), not call.is_backward))
    phases = total([remedy.more_ns, *({call.row.phase: time} for call, time in saved.items())])
    return Found(
        kind="waste",
        title=f"{wording.steps_called(work.name, usual=True)} {remedy.does.replace('{at}', at(blamed))}. "
        f"Changing that would save about {duration(gain)} a step, or {gain / work.step_ns:.0%}.",
        advice=remedy.advice,
        share=min(gain * work.usual.steps / work.process.time_ns, 1),
        subject=remedy.subject,
        site=blamed.row.site or blamed.row.library_site or None,
        name=work.name,
        blamed=blamed.row.caller,
        place=remedy.place or next(iter(phases), "forward"),
        outcome="usual",
    )
