"""What earlier releases stored still opens. `data/format-1` is as release c3b9918 wrote it."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.spans import steps_in

from otelprof.cli import main
from otelprof.model import stored

DATA = Path(__file__).parent / "data/format-1"


def summary(folder, *flags):
    return CliRunner().invoke(main, ["summary", str(folder), *flags], catch_exceptions=False).stdout


def holds(ours, theirs):
    """Whether all that is in `theirs` is in `ours`."""
    if isinstance(theirs, dict):
        return all(key in ours and holds(ours[key], value) for key, value in theirs.items())
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(holds, ours, theirs))
    return ours == (pytest.approx(theirs, rel=1e-12) if isinstance(theirs, float) else theirs)


@pytest.fixture
def edited(tmp_path):
    def edit(change):
        for file in Path(shutil.copytree(DATA / "two-ranks", tmp_path / "run")).glob("*.summary.json"):
            change(content := json.loads(file.read_text()))
            file.write_text(json.dumps(content))
        return tmp_path / "run"

    return edit


@pytest.mark.parametrize("run", ["two-ranks", "gpu"])
def test_format_1_opens_whole(run):
    files = sorted((DATA / run).glob("*.summary.json"))
    for process, file in zip(stored.latest(DATA / run), files, strict=True):
        then = json.loads(file.read_text())
        assert holds(json.loads(json.dumps(stored.as_stored(process))), {**then, "format": stored.FORMAT})
    assert holds(json.loads(summary(DATA / run, "--json")), json.loads((DATA / f"{run}.json").read_text()))
    assert {step.name for step in steps_in(DATA / run)} == {"train"}


def test_a_summary_with_a_total_of_a_later_release_opens(edited):
    def change(content):
        content["a_later_total"] = content["steps"]["train"]["another"] = 1

    assert summary(edited(change)) == summary(DATA / "two-ranks")


def test_a_cause_with_no_advice_is_still_reported(edited):
    def change(content):
        for incident in content["incidents"]:
            incident["cause"] = "later"

    found = json.loads(summary(edited(change), "--json"))
    assert (found["incidents"][0]["cause"], found["advice"]) == ("later", "")


def test_a_value_of_the_wrong_type_is_named(edited, capfd):
    summary(edited(lambda content: content["steps"]["train"].update(steps="many")))
    assert "Expected `int`, got `str` - at `$.steps[...].steps`" in capfd.readouterr().err
