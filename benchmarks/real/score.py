"""Runs programs under otelprof, measures their edits, and prints the labels and the scores."""

import collections
import importlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from benchmarks.real import judge, runner

# The packages that declare programs.
SETS = ("programs", "unseen", "unseen_spare")
TRIAL_LENGTH = 0.3


@dataclass(frozen=True)
class Result:
    gains: dict[str, float]
    judgements: list[judge.Judgement]
    # None if no edit gains much.
    names_a_large_gain: bool | None


def programs_of(set_name):
    """Maps each program's name to its driver's full module name and its declaration."""
    package = importlib.import_module(f"benchmarks.real.{set_name}")
    return {
        name: (f"{package.__name__}.{program.driver}", program) for name, program in package.PROGRAMS.items()
    }


def _gains_in_words(gains):
    return ", ".join(f"{name} {gain:+.0%}" for name, gain in sorted(gains.items(), key=lambda pair: -pair[1]))


def _try_program(name, module, program, folder, length, reuse, gains_only):
    summary = {"findings": [], "verdict": "", "advice": ""}
    if not gains_only:
        if "runs" not in reuse or not (folder / name).exists():
            runner.record(module, folder / name)
        summary = runner.summary(folder / name)
    advised = [edit for finding in summary["findings"] for edit in judge.edits_for(finding, program)]
    edits = dict.fromkeys((*program.edits, *advised))
    gains = runner.gains(module, edits, folder / f"{name}.gains.json", length, "gains" in reuse)
    judgements = [judge.judge(finding, program, gains) for finding in summary["findings"]]
    print(f"{name}: {_gains_in_words(gains)}")
    for finding, judgement in zip(summary["findings"], judgements, strict=True):
        print(
            f"  {judgement.label} ({judgement.reason})\n    {judge.heading(finding)}\n    {finding['advice']}"
        )
    if not judgements and not gains_only:
        print(f"  no finding\n    {summary['verdict']}")
    print(flush=True)
    return Result(gains, judgements, judge.names_a_large_gain(summary, program, gains))


def _show(results):
    words = {None: "", True: "named", False: "MISSED"}
    rows = [
        (
            name,
            " ".join(judgement.label for judgement in result.judgements),
            _gains_in_words(result.gains).partition(",")[0],
            words[result.names_a_large_gain],
        )
        for name, result in results.items()
    ]
    harness.show("Real programs", ["program", "findings", "best edit", "a large gain"], rows)
    judgements = [judgement for result in results.values() for judgement in result.judgements]
    labels = collections.Counter(judgement.label for judgement in judgements)
    findings = len(judgements) - labels["machine"]
    named = [
        result.names_a_large_gain for result in results.values() if result.names_a_large_gain is not None
    ]
    scores = [
        ("false findings", f"{labels['false']} of {findings}", "0"),
        ("useful findings", f"{labels['useful']} of {findings}", "80 %"),
        ("unlabelled findings", f"{labels['unlabelled']} of {findings}", "0"),
        (
            f"a gain of {judge.LARGE_GAIN:.0%} or more is named",
            f"{sum(named)} of {len(named)} programs",
            "90 %",
        ),
        (
            "the advice made the job slower",
            str(sum(judgement.made_it_slower for judgement in judgements)),
            "0",
        ),
        ("the gain was above its bound", str(sum(judgement.beat_its_bound for judgement in judgements)), "0"),
        ("findings about a busy machine, not counted", str(labels["machine"]), ""),
    ]
    harness.show(f"Scores, on {len(results)} programs", ["", "measured", "target"], scores)


def run(programs, keep=None, length=TRIAL_LENGTH, reuse=(), gains_only=False):
    """Returns the names of the programs that failed."""
    results, failed = {}, []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(keep or temporary).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name, (module, program) in programs.items():
            if missing := program.missing_modules():
                print(f"{name}: skipped, as it needs {', '.join(missing)}. See benchmarks/real/README.md\n")
                continue
            try:
                results[name] = _try_program(name, module, program, folder, length, reuse, gains_only)
            except runner.ProgramError as error:
                failed.append(name)
                print(f"{name}: failed: {error}\n", flush=True)
    if not gains_only:
        _show(results)
    return failed
