"""What earlier releases stored still opens. `data/format-1` is as c3b9918 wrote it, `format-2` as 5da59f1,
and `format-3` as ee16167.
"""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.spans import steps_in

import otelprof
from otelprof.cli import main
from otelprof.ingest.stored import folders
from otelprof.ingest.stored.migrations import old_tables

DATA = Path(__file__).parents[1] / "data/format-1"
FORMAT_2, FORMAT_3 = DATA.with_name("format-2"), DATA.with_name("format-3")
RUNS = sorted(run for run in DATA.parent.glob("format-*/*") if run.is_dir())
# Today's rules judge the rows again, and these tables are groupings of the profile.
JUDGED = {"verdict", "advice", "findings"}
GROUPED = {"ops", "kernels", "modules", "functions", "costs", "sampled"}
# As ee16167 had them.
COLUMNS = json.loads((FORMAT_3 / "columns.json").read_text())


def summary(folder, *flags):
    return CliRunner().invoke(main, ["summary", str(folder), *flags], catch_exceptions=False).stdout


def then_and_now(run):
    return json.loads(run.with_suffix(".json").read_text()), json.loads(summary(run, "--json"))


def name_of(run):
    return f"{run.parent.name}/{run.name}"


def keys_of(value):
    """With those of what it holds. The keys of `callers` are the names of ops."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    if not isinstance(value, dict):
        return set()
    inner = {f"{key}.{own}" for key in value.keys() - {"callers"} for own in keys_of(value[key])}
    return {*value, *inner}


def holds(ours, theirs):
    """Whether all that is in `theirs` is in `ours`."""
    if isinstance(theirs, dict):
        return all(key in ours and holds(ours[key], value) for key, value in theirs.items())
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(holds, ours, theirs))
    return ours == (pytest.approx(theirs, rel=1e-9) if isinstance(theirs, float) else theirs)


@pytest.fixture
def edited(tmp_path):
    def edit(change):
        for file in Path(shutil.copytree(DATA / "two-ranks", tmp_path / "run")).glob("*.summary.json"):
            change(content := json.loads(file.read_text()))
            file.write_text(json.dumps(content))
        return tmp_path / "run"

    return edit


def exported(folder):
    return CliRunner().invoke(main, ["export", str(folder), "--format", "csv"], catch_exceptions=False).stdout


@pytest.mark.parametrize("run", RUNS, ids=name_of)
def test_every_released_key_and_table_is_still_there(run, capfd):
    then, now = then_and_now(run)
    assert keys_of(then) <= keys_of(now)
    for before, after in zip(then["steps"], now["steps"], strict=True):
        assert [key for key in GROUPED if before.get(key) and not after[key]] == []
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("run", [run for run in RUNS if run.parent != DATA], ids=name_of)
def test_exact_facts_are_equal(run):
    then, now = then_and_now(run)
    for steps in then["steps"]:
        for key in GROUPED:
            steps.pop(key, None)
    # These two are estimates.
    for peak in then.get("peaks", []):
        del peak["largest_batch"], peak["savings_bytes"]
    # Format 2 has an incident's line only in its words, from which the migration takes it.
    for incident in then["incidents"]:
        if not incident["site"]:
            del incident["site"]
    assert [key for key in then.keys() - JUDGED if not holds(now[key], then[key])] == []


@pytest.mark.parametrize("run", ["two-ranks", "gpu"])
def test_format_1_opens_whole(run):
    then, now = then_and_now(DATA / run)
    (before,), (after,) = then["steps"], now["steps"]
    # Format 1 has only a histogram, whose buckets are up to 20 % wide.
    assert after["percentiles_ns"] == pytest.approx(before.pop("percentiles_ns"), rel=0.1)
    if run == "two-ranks":
        # The first release had slow steps in its means, and blamed the rank that waited.
        slow_ns = sum(each["duration_ns"] - each["usual_ns"] for each in then["incidents"]) / 58
        whole_ns = sum(before.pop("phase_ns_per_step").values())
        assert sum(after["phase_ns_per_step"].values()) == pytest.approx(whole_ns - slow_ns, rel=0.03)
        for rank in then["ranks"]:
            del rank["own_ns_per_step"], rank["waiting_ns_per_step"]
        assert [(each["ranks"], each["site"]) for each in now["findings"]] == [
            ([1], "train.py:10 in <module>")
        ]
    del then["verdict"], then["advice"]
    assert holds(now, then)
    assert {step.name for step in steps_in(DATA / run)} == {"train"}


@pytest.mark.parametrize("run", [run for run in RUNS if run.parent != DATA], ids=name_of)
def test_released_findings_are_made_again(run):
    then, now = then_and_now(run)
    before, after = ([(each["kind"], *each["ranks"]) for each in found["findings"]] for found in (then, now))
    assert (after[0], set(before) - set(after)) == (before[0], set())


@pytest.mark.parametrize("run", [FORMAT_2 / "late-rank", FORMAT_3 / "late-rank"], ids=name_of)
def test_todays_rules_say_when_a_rank_became_late(run):
    finding = then_and_now(run)[1]["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["steps"]) == ("late_rank", [1], [60, 134])
    assert "That began at step 60" in finding["title"]


def test_a_modules_time_outside_its_ops_is_kept():
    then, now = then_and_now(FORMAT_3 / "late-rank")
    before, after = (found["steps"][0]["modules"][0]["forward_ns_per_step"] for found in (then, now))
    assert after == pytest.approx(before, rel=0.25)


@pytest.mark.parametrize("run", sorted(FORMAT_3.glob("*.counts.json")), ids=lambda file: file.name)
def test_sql_has_the_released_columns_and_rows(run):
    loaded = otelprof.load(FORMAT_3 / run.name.partition(".")[0])
    for table, count in json.loads(run.read_text()).items():
        rows = loaded.sql(f"FROM {table}")
        assert [f"{name} {kind}" for name, kind in zip(rows.columns, rows.types, strict=True)] == COLUMNS[
            table
        ]
        assert len(rows) >= count if table == "findings" else len(rows) == count


@pytest.mark.parametrize(
    ("run", "sql", "values"),
    [
        (
            "format-1/gpu",
            "end_unix_ns, outcome, cpu_ns, device_ns, input_elements FROM steps",
            (None, "", *[None] * 3),
        ),
        ("format-2/two-ranks", "device_ns, device_bytes, input_tokens FROM steps", (None, 0, 0)),
        ("format-3/waste", "device_ns, device_bytes, input_tokens FROM steps", (0, 0, 0)),
        ("format-3/waste", "min(module), min(library_site), min(outcome) FROM ops", ("", "", "")),
        ("format-3/waste", "count(*) - count(site), count(*) - count(file) FROM ops", (0, 0)),
        ("format-3/waste", "thread FROM samples", ("",)),
        ("format-3/waste", "trace_id, steps FROM findings WHERE kind = 'waste'", (None, None)),
        ("format-3/gpu", "parent_span_id FROM spans WHERE kind = 'step'", (None,)),
    ],
)
def test_what_was_null_or_empty_in_sql_still_is(run, sql, values):
    assert otelprof.load(DATA.parent / run).sql(f"SELECT DISTINCT {sql}").fetchall() == [values]


@pytest.mark.parametrize("run", [FORMAT_2 / "two-ranks", FORMAT_3 / "gpu"], ids=name_of)
def test_the_csv_is_as_it_was(run):
    assert exported(run).splitlines() == run.with_suffix(".csv").read_text().splitlines()


def test_an_early_step_has_the_outcome_that_the_summary_gave_it_later(tmp_path):
    run = shutil.copytree(FORMAT_3 / "waste", tmp_path / "run")
    content = json.loads((file := next(run.glob("*.summary.json"))).read_text())
    content["steps"]["train"]["rejudged"] = [[6, "gc"]]
    file.write_text(json.dumps(content))
    assert otelprof.load(run).sql("SELECT number FROM steps WHERE outcome = 'gc'").fetchall() == [(6,)]
    assert [row["step"] for row in csv.DictReader(exported(run).splitlines()) if row["outcome"] == "gc"] == [
        "6"
    ]


@pytest.mark.parametrize(
    ("run", "kind", "began"),
    [(FORMAT_3 / "late-rank", "late_rank", 60), (FORMAT_3 / "regression", "regression", 100)],
    ids=["sampled", "periods"],
)
def test_coarse_rows_and_samples_stand_in_for_a_long_runs_deleted_rows(
    tmp_path, monkeypatch, capfd, run, kind, began
):
    sums = "SELECT rank, sum(steps), sum(time_ns) FROM steps GROUP BY rank ORDER BY rank"
    whole = otelprof.load(run).sql(sums).fetchall()
    monkeypatch.setattr(old_tables, "_MOST_ROWS_TO_ROLL_UP", 100)
    run = shutil.copytree(run, tmp_path / "run")
    for file in run.glob("*.0000.rows"):
        last_lines = gzip.decompress(file.read_bytes()).splitlines(keepends=True)[-15:]
        file.with_name(file.name.replace(".0000.", ".0007.")).write_bytes(gzip.compress(b"".join(last_lines)))
        file.unlink()
    finding = json.loads(summary(run, "--json"))["findings"][0]
    assert (finding["kind"], finding["steps"][0]) == (kind, pytest.approx(began, abs=4))
    assert otelprof.load(run).sql(sums).fetchall() == whole
    assert capfd.readouterr().err == ""


def test_format_2_has_its_coarse_rows(tmp_path):
    run = shutil.copytree(FORMAT_2 / "two-ranks", tmp_path / "run")
    for file in run.glob("*.rows"):
        file.unlink()
    timeline = folders.latest(run).first.tables.timeline("train")
    assert (sum(row.steps for row in timeline), all(row.phases_ns for row in timeline)) == (89, True)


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
        content["steps"]["train"]["slow"] = {"later": 1}

    found = json.loads(summary(edited(change), "--json"))
    slow = [each for each in found["findings"] if each["kind"] == "slow_steps"]
    assert (found["incidents"][0]["cause"], [each["advice"] for each in slow]) == ("later", [""])


def test_a_value_of_the_wrong_type_is_named(edited, capfd):
    summary(edited(lambda content: content["steps"]["train"].update(steps="many")))
    assert "Expected `int`, got `str` - at `$.steps[...].steps`" in capfd.readouterr().err
