"""The verdict on a run in which nothing was found."""

from otelprof._native import format_duration
from otelprof.findings.sums import without_pauses
from otelprof.model.summary import Kind, Steps

# The detector compares no step until it has this many of its kind.
_UNJUDGED_STEPS = 8
_LEAST_EXCESS_NS = 20_000_000


def without_findings(steps: list[Steps], is_file: bool) -> tuple[str, str]:
    if steps and all(each.name == "window" for each in steps):
        return (
            "No steps were found, so nothing was judged. Ops are grouped into windows of time.",
            "Set OTELPROF_STEP_RANGE to the name of a range that is one step, and read the file again."
            if is_file
            else 'Mark each request or iteration with otelprof.step("name").',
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
    if steps.host_bound_share is not None:
        text += f" The GPU is busy for {1 - steps.host_bound_share:.0%} of it."
    whole = steps.count * sum(steps.phase_ns_per_step.values())
    times = [(kind, sum(kind.phase_ns_per_step.values())) for kind in steps.kinds[1:]]
    longer = [kind for kind, each in times if _stands_out(each, median) and kind.count * each > whole / 5]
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
    return text, ""


def _stands_out(time: float, median: int) -> bool:
    return time > max(2 * median, median + _LEAST_EXCESS_NS)


def _cycle(kind: Kind) -> str:
    which = f"One in {kind.period} takes" if kind.period else f"{kind.count:,} take"
    time = format_duration(round(sum(kind.phase_ns_per_step.values())))
    return f"{which} {time} by design, with {kind.description}."
