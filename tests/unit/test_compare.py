"""`otelprof compare`, on made-up runs whose noise is known."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from support.models import Training
from support.stored_runs import store

from otelprof.cli import main
from otelprof.tables.rows import Row

DATA = Path(__file__).parents[1] / "data/format-1"
PHASES = {"data": 0.3e6, "forward": 30e6, "backward": 45e6, "optimizer": 22e6, "other": 2.7e6}


@pytest.fixture
def made_up(tmp_path):
    """Each run's speed drifts, so that neighbouring steps are alike. Its first step is a long start-up."""
    chooser = random.Random(0)

    def make(speed=1, waits=0, every=0, drift=0.002, torch_version="2.13.0", steps=300, **factors):
        rows, level = [], 0
        for number in range(steps):
            level = 0.95 * level + chooser.gauss(0, drift)
            own = speed * math.exp(level) * (100 if number == 0 else 1)
            phases = {
                key: round(time * own * factors.get(key, 1) * chooser.gauss(1, 0.01))
                for key, time in PHASES.items()
            }
            cpu = sum(phases.values())
            phases["forward"] += round(waits)
            phases["gc"] = 100_000_000 if every and number % every == 0 else 0
            outcome = "" if number else "start_up"
            rows.append(
                Row(
                    number,
                    "train",
                    number + 1,
                    sum(phases.values()),
                    outcome,
                    phases_ns=phases,
                    cpu_ns=cpu,
                    waits_ns={"core": round(waits)},
                )
            )
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        store(folder, rows, torch_version=torch_version)
        return folder

    return make


def compare(*arguments, status=0):
    result = CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def figures(*runs):
    return json.loads(compare(*runs, "--json").stdout)


@pytest.mark.parametrize(
    ("new", "verdict", "change", "phase"),
    [
        ({}, "same", 0, None),
        ({"forward": 1 + 5 / 30}, "slower", 0.05, "forward"),
        ({"data": 1 + 5 / 0.3, "speed": 0.85}, "slower", 0.05, "data"),
        ({"forward": 0.8, "backward": 0.8}, "faster", -0.15, "backward"),
        ({"every": 10}, "slower", 0.1, "gc"),
        ({"speed": 1.2}, "unclear", 0, None),
        ({"speed": 1.2, "torch_version": "2.14.0"}, "slower", 0.2, "backward"),
        ({"waits": 40e6}, "unclear", 0.4, "forward"),
    ],
)
def test_verdicts(new, verdict, change, phase, made_up):
    found = figures(made_up(), made_up(**new))
    assert (found["verdict"], found["change"]) == (verdict, pytest.approx(change, abs=0.015))
    assert found["interval"][0] < change < found["interval"][1]
    assert phase in (None, found["phases"][0]["name"])
    assert found["throughput"][0]["change"] == pytest.approx(1 / (1 + found["change"]) - 1)
    assert [each["name"] for each in found["differences"]] == ["torch"] * ("torch_version" in new)


def test_drift_within_runs_is_not_taken_for_a_change(made_up):
    # Differing versions leave only the clock to go by.
    pairs = ((made_up(drift=0.03), made_up(drift=0.03, torch_version="2.14.0")) for _ in range(20))
    assert [figures(*pair)["verdict"] for pair in pairs] == ["unclear"] * 20


def test_a_run_of_only_start_up_is_said_to_be_that(made_up):
    found = figures(made_up(steps=1), made_up())
    assert (found["verdict"], found["interval"]) == ("unclear", None)
    assert "includes start-up" in found["notes"][0]


def test_the_gate_closes_only_above_the_whole_interval(made_up, tmp_path):
    base, new = made_up(), made_up(forward=1 + 10 / 30)
    assert "Steps are slower" in compare(base, new, "--fail-above", "5%", status=1).stdout
    compare(base, new, "--fail-above", "0.1")
    compare(new, base, "--fail-above", "0%")
    assert "such as 5%" in compare(base, new, "--fail-above", "5", status=2).stderr
    assert "is not a folder" in compare(base, tmp_path / "missing", "--fail-above", "5%", status=2).stderr
    assert "['train']" in compare(base, new, "--step-name", "infer", status=2).stderr


@pytest.mark.slow
def test_real_runs_list_what_else_differs(record):
    folders = []
    for batch in (2, 4):
        with record(level="deep") as run:
            training = Training()
            for _ in range(6):
                training.model(torch.ones(batch, 8)).sum().backward()
                training.optimizer.step()
        folders.append(run.folder)
    found = figures(*folders)
    assert found["differences"] == [{"name": "batch shape", "base": "[2, 8]", "new": "[4, 8]"}]
    assert all(found[name] for name in ("phases", "modules", "ops"))


def test_format_1_and_trace_files(tmp_path):
    assert figures(DATA / "two-ranks", DATA / "two-ranks")["change"] == 0
    for name, time in (("base", 500), ("new", 800)):
        events = []
        for step in range(4):
            at = {"ph": "X", "pid": 1, "tid": 1, "ts": 1000 * step}
            events.append({**at, "cat": "user_annotation", "name": f"ProfilerStep#{step}", "dur": time + 100})
            events.append({**at, "cat": "cpu_op", "name": "aten::mm", "dur": time})
        (tmp_path / f"{name}.json").write_text(json.dumps({"traceEvents": events}))
    found = figures(tmp_path / "base.json", tmp_path / "new.json")
    assert (found["verdict"], found["change"]) == ("slower", pytest.approx(0.5))
    assert found["ops"] == [{"name": "aten::mm", "base_ns": 500_000, "new_ns": 800_000}]


def test_all_runs_pairs_them_and_finds_what_one_pair_cannot(made_up, tmp_path):
    speeds, sides = (1, 1.3, 0.9, 1.2, 1.05), {"base": {}, "same": {}, "new": {"backward": 1.11}}
    runs = {
        side: [made_up(each, drift=0.02, **factors) for each in speeds] for side, factors in sides.items()
    }
    for side, folders in runs.items():
        (tmp_path / side).mkdir()
        for at, folder in enumerate(folders):
            file = next(folder.rename(tmp_path / side / str(at)).glob("*.summary.json"))
            file.write_text(json.dumps(json.loads(file.read_text()) | {"start_unix_ns": at}))
    found = figures(tmp_path / "base", tmp_path / "new", "--all-runs")
    assert (found["verdict"], found["phases"][0]["name"]) == ("slower", "backward")
    assert found["change"] == pytest.approx(0.05, abs=0.01)
    assert figures(tmp_path / "base", tmp_path / "same", "--all-runs")["verdict"] in ("same", "unclear")
    assert "5 and 1" in compare(tmp_path / "base", tmp_path / "new/0", "--all-runs", status=2).stderr
