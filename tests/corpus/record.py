"""Records the corpus afresh: `cd tests && PYTHONPATH=.. python -m corpus.record [NAME...]`.

The name `real` stands for all the programs of `benchmarks/real/programs`.
"""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import doubles
from support.jobs import ROOT, eventually, exporters, free_port

from corpus import neutral
from corpus.plans import PLANS, REAL
from otelprof.runtime import probe

RUNS = Path(__file__).with_name("runs")
_LONGEST_JOB_SECONDS = 180
_VARIABLES = {
    "OTELPROF": 1,
    "OTELPROF_DIR": "out",
    "OTELPROF_STRICT": 1,
    "OTEL_EXPORTER_PROMETHEUS_PORT": 0,
    "OMP_NUM_THREADS": 1,
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": 1,
    "HF_HUB_DISABLE_TELEMETRY": 1,
}


def record(name, plan, destination, python=sys.executable):
    """Replaces `destination`, but only once the job has ended as planned."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        _run(name, plan, scratch, python)
        files = [
            file for file in (scratch / "out" / name).iterdir() if plan.traces or file.suffix != ".jsonl"
        ]
        neutral.copy(files, scratch / "neutral", scratch)
        (scratch / "neutral/truth.json").write_text(json.dumps(_truth(plan, scratch), indent=2) + "\n")
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree(scratch / "neutral", destination)


def _environment(name, plan, scratch):
    variables = {
        key: value
        for key, value in os.environ.items()
        if key == "OTELPROF_CACHE_DIR" or not key.startswith(("OTEL_", "OTELPROF", "REAL_"))
    }
    variables |= _VARIABLES | plan.variables | {"OTELPROF_RUN_ID": name, "TMPDIR": scratch}
    variables |= {"OTELPROF_MAX_SPANS": 20} if plan.traces else {}
    variables |= doubles.variables() if plan.is_simulated else {"CUDA_VISIBLE_DEVICES": ""}
    inherited = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    folders = [*inherited, ROOT, ROOT / "tests", ROOT / "tests/support"]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    if plan.ranks > 1:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": plan.ranks}
    return {key: str(value) for key, value in variables.items()}


def _run(name, plan, scratch, python):
    module, *arguments = plan.program.split()
    command = [python, "-m", f"{plan.package}.{module}", *arguments]
    environment, log, processes = _environment(name, plan, scratch), scratch / "log", []
    with open(log, "a") as output:
        try:
            for rank in range(plan.ranks):
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if plan.ranks > 1 else {}
                # With `start_new_session`, the job would get a new autogroup and lose its priority.
                processes.append(
                    subprocess.Popen(
                        command, cwd=scratch, env=environment | place, stdout=output, stderr=output
                    )
                )
            statuses = {process.wait(_LONGEST_JOB_SECONDS) for process in processes}
        finally:
            for process in processes:
                process.kill()
                process.wait()
    eventually(lambda: not exporters(scratch))
    said = log.read_text(errors="replace")
    if statuses != {int(plan.fails)} or "internal error" in said:
        raise ValueError(f"the job exited with {sorted(statuses)}, and said:\n{said[-3000:]}")


def _truth(plan, scratch):
    ranks = [json.loads(file.read_text()) for file in scratch.glob("own-*.json")]
    counts = [{name: len(times) for name, times in rank.items()} for rank in ranks]
    if not counts or counts != [counts[0]] * plan.ranks:
        raise ValueError(f"the job's stopwatch should have the same steps for each rank, and has {counts}")
    # The step in which a job fails never reaches the stopwatch.
    untimed = plan.untimed_steps + (1 if plan.fails else 0)
    steps = {name: count + untimed for name, count in counts[0].items() if plan.checks_steps}
    # The first step holds the start-up.
    medians = {
        name: round(statistics.median(ns for rank in ranks for ns in rank[name][1:])) for name in steps
    }
    return {
        "about": plan.about,
        "steps": steps,
        "median_step_ns": medians,
        "findings": plan.findings,
        "absent": plan.absent,
    }


def main(names):
    names = [name for given in names for name in (REAL if given == "real" else [given])]
    if unknown := [name for name in names if name not in PLANS]:
        sys.exit(f"There is no run named {', '.join(unknown)}. The runs are {', '.join(PLANS)}.")
    # Otherwise the first job would build it, as a part of its start-up.
    probe.build()
    failed = []
    for name in names or PLANS:
        plan, start = PLANS[name], time.monotonic()
        if missing := [module for module in plan.needs if not importlib.util.find_spec(module)]:
            print(
                f"{name}: skipped, as it needs {', '.join(missing)}. See tests/corpus/README.md", flush=True
            )
            continue
        try:
            record(name, plan, RUNS / name)
        except (ValueError, subprocess.TimeoutExpired) as error:
            failed.append(name)
            print(f"{name}: failed, and its files are unchanged: {error}", flush=True)
        else:
            size = sum(file.stat().st_size for file in (RUNS / name).iterdir())
            print(f"{name}: {size // 1024} KiB in {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"These runs failed: {' '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
