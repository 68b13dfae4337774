"""The findings of a run: detectors, then claims, then the words that depend on the final figures."""

from msgspec import structs

from otelprof.analysis import detectors
from otelprof.analysis.claims import allocator, critical_path
from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import cached
from otelprof.analysis.wording import duration
from otelprof.tables.run import Run


def of_run(run: Run) -> list[Candidate]:
    """Most urgent first."""
    of_processes = [
        (process, candidate)
        for process in run.processes
        for detector in detectors.OF_PROCESS
        for candidate in cached.found_by(detector, process)
    ]
    candidates = critical_path.across_processes(of_processes, run)
    for detector_of_run in detectors.OF_RUN:
        candidates += cached.run_contained(detector_of_run, run)
    found = allocator.allocate(candidates, run)
    are_several = sum(candidate.share is not None for candidate in found) > 1
    return [_with_its_gain(candidate, are_several) for candidate in found]


def _with_its_gain(candidate: Candidate, is_one_of_several: bool) -> Candidate:
    """A title says what a fault costs. Where mending it would save clearly less, it says that too."""
    gain = ""
    if candidate.gain_of:
        steps, step_ns = candidate.gain_of
        saved_ns = candidate.claimed_ns / steps
        gain = f" Changing that would save up to {duration(saved_ns)} a step, or {saved_ns / step_ns:.0%}."
    elif (
        candidate.stated_ns
        and candidate.share is not None
        and candidate.claimed_ns < 0.9 * candidate.stated_ns
    ):
        what = "With the other findings mended, this one" if is_one_of_several else "Mending that"
        gain = f" {what} would save {candidate.share:.0%} of the run."
    return structs.replace(candidate, title=candidate.title + gain)
