"""The summary's first sentence, and its advice."""

from otelprof._native import CAUSE_ADVICE, format_duration
from otelprof.findings.sums import without_pauses
from otelprof.model.summary import Kind, RankedIncident, Steps

# The detector compares no step until it has this many of its kind.
_UNJUDGED_STEPS = 8
_LEAST_EXCESS_NS = 20_000_000
_ADVICE = {
    "died": "Read the end of its log, and its host's. Steps up to half a second before are counted here.",
    "stalled": "Its trace holds every thread's Python stack.",
    "error": "Its trace holds the traceback, and what ran before it.",
}


def verdict(
    steps: list[Steps], incidents: list[RankedIncident], late_rank: int | None, many_ranks: bool
) -> tuple[str, str]:
    if incidents:
        worst = incidents[0]
        if worst.kind == "died":
            who = f"Rank {worst.rank}" if many_ranks else "The process"
            advice = (
                "Give the job more memory, or find what grows."
                if worst.cause == "memory"
                else _ADVICE["died"]
            )
            return f"{who} {worst.explanation}.", advice
        which = "Step" if worst.step_name == "train" else f"{worst.step_name} step"
        outcome = {"slow": "was slow", "error": "failed"}.get(worst.kind, worst.kind)
        where = f" on rank {worst.rank}" if many_ranks else ""
        waiting = f" Rank {worst.rank} was late, and the others waited for it." if worst.waiting_ranks else ""
        # A newer release may have stored a cause that this one does not know.
        advice = _ADVICE.get(worst.kind) or CAUSE_ADVICE.get(worst.cause, "")
        return (
            f"{which} {worst.number} {outcome}{where}: {worst.explanation.rstrip('.')}.{waiting}",
            advice,
        )
    if late_rank is not None:
        return f"No slow steps, but the others wait for rank {late_rank}.", "Compare its phases with theirs."
    if steps and all(each.name == "window" for each in steps):
        return (
            "No steps were found, so nothing was judged. Ops are grouped into windows of time.",
            'Mark each request or iteration with otelprof.step("name").',
        )
    timed = (each for each in steps if each.percentiles_ns and without_pauses(each.phase_ns_per_step))
    main = next((each for each in timed if each.name != "window"), None)
    return _all_clear(main) if main else ("No step has ended yet, after start-up.", "")


def _all_clear(steps: Steps) -> tuple[str, str]:
    phases = without_pauses(steps.phase_ns_per_step)
    phase, time = next(iter(phases.items()))
    median, longest = steps.percentiles_ns["p50"], steps.percentiles_ns["max"]
    text = (
        f"No slow steps. A usual one takes {format_duration(median)}, "
        f"and {time / sum(phases.values()):.0%} of the time is {phase}."
    )
    longer = [kind for kind in steps.kinds[1:] if _stands_out(sum(kind.phase_ns_per_step.values()), median)]
    if longer:
        text += " " + _cycle(max(longer, key=lambda kind: kind.count * sum(kind.phase_ns_per_step.values())))
    elif _stands_out(longest, median):
        number = next((number for number, time in steps.timeline if time == longest), None)
        if number is not None and number - steps.timeline[0][0] < _UNJUDGED_STEPS:
            text = text.replace(
                "No slow steps.", f"No slow steps after the first {_UNJUDGED_STEPS}, which are not judged."
            )
            text += f" One of those took {format_duration(longest)}."
        else:
            text += f" Their length varies, up to {format_duration(longest)}."
    return text, CAUSE_ADVICE["data"] if phase == "data" else ""


def _stands_out(time: float, median: int) -> bool:
    return time > max(2 * median, median + _LEAST_EXCESS_NS)


def _cycle(kind: Kind) -> str:
    which = f"One in {kind.period} takes" if kind.period else f"{kind.count:,} take"
    time = format_duration(round(sum(kind.phase_ns_per_step.values())))
    return f"{which} {time} by design, with {kind.description}."
