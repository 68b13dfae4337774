"""The summary against jobs' own timers. A busy machine slows both alike.

These are also the contract tests of the trainers' and c10d's private seams.
"""

import json
import statistics

import pytest
from support.jobs import ROOT, torchrun

from otelprof.analysis.summary import of_run as analysis
from otelprof.ingest.stored import folders
from otelprof.tables.rows import PAUSES
from otelprof.tables.run import Run

VARIABLES = {"OTELPROF": None, "PYTHONPATH": ROOT / "tests", "HF_HUB_OFFLINE": 1}


def mismatches(process, own):
    (found,) = analysis.analyse(Run([process])).steps
    if found.count != len(own):
        return {"steps": (found.count, len(own))}
    median = statistics.median(step["wall"] - sum(step.get(pause, 0) for pause in PAUSES) for step in own[1:])
    pairs = {"median": (found.percentiles_ns["p50"], median)}
    timed = {phase for step in own[1:] for phase in step} - {"wall"}
    for phase in timed | {*PAUSES, "data", "no_grad"}:
        pairs[phase] = (
            found.phase_ns_per_step.get(phase, 0),
            statistics.mean(step.get(phase, 0) for step in own[1:]),
        )
    print(f"largest difference: {max(abs(a - b) for a, b in pairs.values()) / median:.2%}")
    # Other tests may take the job's core just outside one of its timers.
    near = 0.03 * median + 1.5 * sum(process.host_waits_ns.values()) / (found.count - 1)
    return {name: pair for name, pair in pairs.items() if pair[0] != pytest.approx(pair[1], abs=near)}


def check(job, loops):
    """Gives each loop's summary."""
    runs = {
        file.parent.name: folders.latest(file.parent).processes for file in job.folder.glob("*/own0.json")
    }
    wrong = {}
    for name, processes in runs.items():
        for process in processes:
            print(name, process.rank, end=" ")
            own = json.loads((job.folder / name / f"own{process.rank}.json").read_text())
            wrong |= {(name, process.rank, what): pair for what, pair in mismatches(process, own).items()}
    assert not wrong
    assert len(runs) == loops
    return {name: analysis.analyse(Run(processes)) for name, processes in runs.items()}


@pytest.mark.parametrize("level", ["steps", "auto"])
@pytest.mark.long
def test_plain_loops(job, level):
    pytest.importorskip("IPython")
    job.run("python", "-m", "loops.plain", OTELPROF_LEVEL=level, IPYTHONDIR=job.folder, **VARIABLES)
    runs = check(job, 18)
    assert [each.name for each in runs["fetch_in_a_range"].steps[0].ranges] == ["data"]
    for name in ("rollouts", "gan_with_several_critic_steps"):
        assert [kind.count for kind in runs[name].steps[0].kinds] == [5, 2]


@pytest.mark.long
def test_trainers(job):
    job.run("python", "-m", "loops.trainers", HF_HOME=job.folder / "hub", **VARIABLES)
    runs = check(job, 6)
    last = {name: run.steps[0].timeline[-1][0] for name, run in runs.items()}
    assert (last["with_hugging_face"], last["with_hugging_face_resumed"]) == (8, 16)
    assert (last["with_lightning"], last["with_lightning_resumed"]) == (7, 15)
    assert runs["with_lightning"].work == {"samples": 8}
    run = runs["with_hugging_face"]
    assert run.work == {"samples": 16, "tokens": 128}
    assert run.work_per_second["tokens"] == pytest.approx(16e9 / run.steps[0].mean_ns)
    assert run.run_ns["checkpoint"] > 0


@pytest.mark.long
def test_ranks(job):
    job.run(*torchrun(), "-m", "loops.ranks", **VARIABLES)
    runs = check(job, 6)
    assert {name: run.late_rank for name, run in runs.items()} == dict.fromkeys(runs, 1)
    for name in ("fsdp2", "tensor_parallel"):
        ops = [op.name for op in runs[name].steps[0].ops]
        assert "aten::addmm" in ops
        assert not [op for op in ops if op.startswith("Python")]
