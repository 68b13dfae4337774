"""What earlier releases stored still opens. `data/format-1` is as c3b9918 wrote it, and `format-2` as
5da59f1.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.spans import steps_in

from otelprof.cli import main
from otelprof.ingest.stored import folders, summaries

DATA = Path(__file__).parents[1] / "data/format-1"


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
    for process, file in zip(folders.latest(DATA / run).processes, files, strict=True):
        then = json.loads(file.read_text())
        assert holds(
            json.loads(json.dumps(summaries.as_stored(process))), {**then, "format": summaries.FORMAT}
        )
    then, now = json.loads((DATA / f"{run}.json").read_text()), json.loads(summary(DATA / run, "--json"))
    # That release blamed the rank that waited.
    assert holds(now, then | {key: now[key] for key in ("verdict", "advice") if run == "two-ranks"})
    assert {step.name for step in steps_in(DATA / run)} == {"train"}


def exported(folder):
    return CliRunner().invoke(main, ["export", str(folder), "--format", "csv"], catch_exceptions=False).stdout


def test_format_2_opens_whole():
    run = DATA.with_name("format-2") / "two-ranks"
    then, now = json.loads(run.with_suffix(".json").read_text()), json.loads(summary(run, "--json"))
    assert [each["title"] for each in now.pop("findings")][:2] == [
        each["title"] for each in then.pop("findings")
    ][:2]
    for incident in then["incidents"]:
        del incident["site"]
    assert holds(now, then)
    assert exported(run).splitlines() == run.with_suffix(".csv").read_text().splitlines()
    assert sum(row.steps for row in folders.latest(run).first.tables.coarse("train")) == 89


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:3000]),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(b"garbage"),
        lambda file: file.unlink() or file.mkdir(),
        Path.unlink,
    ],
    ids=["cut", "empty", "garbage", "unreadable", "gone"],
)
@pytest.mark.parametrize("files", ["rows", "rows periods"])
def test_lost_history_is_named_and_the_rest_stands_in(tmp_path, capfd, damage, files):
    run = shutil.copytree(DATA.with_name("format-2") / "two-ranks", tmp_path / "run")
    for kind in files.split():
        damage(*run.glob(f"rank0*.{kind}"))
    rows = list(csv.DictReader(exported(run).splitlines()))
    assert sum(int(each["steps"]) for each in rows) == 180
    assert [
        f".{kind} cannot be read whole" in said for said in [capfd.readouterr().err] for kind in files.split()
    ] == [True] * len(files.split())


def test_two_runs_in_one_folder_are_not_merged(tmp_path, capfd):
    for format in ("format-1", "format-2"):
        for file in DATA.with_name(format).glob("two-ranks/*.summary.json"):
            (tmp_path / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"run_id": format}))
    assert len(json.loads(summary(tmp_path, "--json"))["ranks"]) == 2
    assert "several runs" in capfd.readouterr().err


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
