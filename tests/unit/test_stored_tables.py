"""Today's files of tables, when some are lost, damaged, out of date or crafted."""

import csv
import gzip
import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec import structs
from support.stored_runs import output, packed, rollup_of, store

import otelprof
from otelprof.cli import main
from otelprof.core import log
from otelprof.ingest.stored import folders
from otelprof.ingest.stored.table_files import path_of
from otelprof.tables.rows import Line, OpRow, RecordedStep, Row
from otelprof.tables.site import Site

MS = 10**6
STEPS, SLOWER_FROM = 1200, 700
FORWARD, LOG = Site("/job/model.py", 7, "Model.forward"), Site("/job/train.py", 20, "log")
RUN_NS = {"start_up": 10**9, "steps": 131 * MS, "between_steps": MS, "after_last_step": MS}
COMMANDS = [["summary"], ["summary", "--json"], ["summary", "--step", "5"], ["export", "--format", "csv"]]


def made_up_rows(steps=STEPS):
    """From `SLOWER_FROM` on, steps spend 10 ms more at `LOG`."""
    chooser, rows = random.Random(0), []
    for number in range(steps):
        phases = {"forward": 10 * MS + chooser.randrange(MS // 10), "other": MS}
        if number >= SLOWER_FROM:
            phases["other"] += 10 * MS
        lines = [Line(LOG, LOG, "", "other", False, phases["other"])]
        outcome, end = "" if number else "start_up", (number + 1) * 30 * MS
        rows.append(Row(number, "train", end, sum(phases.values()), outcome, phases_ns=phases, lines=lines))
    return rows


def stored(folder, rows, **facts):
    op = OpRow(
        "train", 5, op="aten::mm", module="Model", site=FORWARD, phase="forward", calls=1, host_ns=8 * MS
    )
    recorded = RecordedStep(rows[5], is_deep=True, modules={"Model": ("Model", 0)}, pieces=[packed([op])])
    return store(folder / "run", rows, [recorded], rows_a_file=500, **facts)


@pytest.fixture
def summary(tmp_path):
    return stored(tmp_path, made_up_rows())


def figures(summary):
    return json.loads(output("summary", summary.parent, "--json"))


def changes(summary):
    return [each["steps"][0] for each in figures(summary)["findings"] if each["kind"] == "regression"]


def steps_of(summary):
    """SQL and the CSV read the files in different ways, and must agree."""
    sql = "SELECT number, steps, outcome FROM steps ORDER BY ALL"
    rows = otelprof.load(summary.parent).sql(sql).fetchall()
    table = csv.DictReader(output("export", summary.parent, "--format", "csv").splitlines())
    assert sorted((int(row["step"]), int(row["steps"]), row["outcome"]) for row in table) == rows
    return rows


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0xFF
    file.write_bytes(content)


DAMAGE = {
    "cut": cut,
    "flipped": flip_a_byte,
    "empty": lambda file: file.write_bytes(b""),
    "garbage": lambda file: file.write_bytes(b"garbage"),
    "not_rows": lambda file: file.write_bytes(gzip.compress(b"[1]\n")),
    "unreadable": lambda file: file.unlink() or file.mkdir(),
    "gone": Path.unlink,
}


def test_a_sound_run_has_every_step_and_no_warning(summary, capfd):
    assert [number for number, _, _ in steps_of(summary)] == list(range(STEPS))
    assert changes(summary) == [pytest.approx(SLOWER_FROM, abs=8)]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_lost_rollup_is_made_again_from_the_rows(summary, capfd, damage):
    sound = figures(summary)
    DAMAGE[damage](path_of(summary, "rollup"))
    assert figures(summary) == sound
    assert capfd.readouterr().err.count(".rollup cannot be read whole") == 1


@pytest.mark.parametrize("damage", DAMAGE)
def test_lost_recorded_steps_cost_only_ops_and_modules(summary, capfd, damage):
    (sound,) = figures(summary)["steps"]
    DAMAGE[damage](path_of(summary, "recorded"))
    (steps,) = figures(summary)["steps"]
    assert ([op["name"] for op in sound["ops"]], steps["ops"]) == (["aten::mm"], [])
    assert steps["phase_ns_per_step"] == sound["phase_ns_per_step"]
    assert changes(summary)
    # A process that has recorded no step has no such file.
    assert (".recorded cannot be read whole" in capfd.readouterr().err) == (damage != "gone")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", [0, 1, 2])
def test_coarse_rows_stand_in_for_lost_rows(summary, capfd, damage, file):
    DAMAGE[damage](path_of(summary, "rows", file))
    rows = steps_of(summary)
    assert sum(steps for _, steps, _ in rows) == STEPS
    assert sum(steps == 1 for _, steps, _ in rows) > STEPS - 520
    assert changes(summary)
    # A job deletes its oldest file itself.
    assert ("rows cannot be read whole" in capfd.readouterr().err) == ((damage, file) != ("gone", 0))


def test_the_summary_alone_still_counts_every_step(summary):
    sound = figures(summary)["steps"][0]
    for file in set(summary.parent.iterdir()) - {summary}:
        file.unlink()
    steps = figures(summary)["steps"][0]
    assert all(steps[key] == sound[key] for key in ("count", "percentiles_ns", "phase_ns_per_step"))
    assert sum(steps for _, steps, _ in steps_of(summary)) == STEPS


@pytest.mark.parametrize("deleted", [1, 2])
def test_rotated_files_lose_no_time(summary, capfd, deleted):
    sql = "SELECT sum(steps), sum(time_ns), min(number) FROM steps"
    sound = otelprof.load(summary.parent).sql(sql).fetchall()
    for number in range(deleted):
        path_of(summary, "rows", number).unlink()
    assert otelprof.load(summary.parent).sql(sql).fetchall() == sound
    assert all(steps == 1 for number, steps, _ in steps_of(summary) if number > 500 * deleted + 8)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("rolled_up", [0, 3, 600])
@pytest.mark.parametrize("summed_up", [3, STEPS])
def test_rows_are_added_to_the_older_rollup_of_a_running_job(tmp_path, capfd, rolled_up, summed_up):
    rows = made_up_rows()
    summary = stored(tmp_path, rows, finished=False, overall=rollup_of(rows[:summed_up]).overall())
    path_of(summary, "rollup").write_bytes(packed(rollup_of(rows[:rolled_up]).ranges()))
    with open(path_of(summary, "rows", 2), "ab") as file:
        file.write(packed(rows[:1])[:20])
    timeline = folders.latest(summary.parent).first.tables.timeline("train")
    assert sum(row.steps for row in timeline) == STEPS - 1
    assert len(steps_of(summary)) == STEPS
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("number", "rolled_up"), [(2, 4), (2, 41), (19, 20)])
def test_a_step_that_was_judged_again_has_one_row(tmp_path, number, rolled_up):
    rows = made_up_rows(40)
    rows.insert(22, structs.replace(rows[number], outcome="gc", excess_ns=MS, replaces=True))
    summary = store(tmp_path / "run", rows, rows_a_file=20, finished=rolled_up == len(rows))
    path_of(summary, "rollup").write_bytes(packed(rollup_of(rows[:rolled_up]).ranges()))
    outcomes = {0: "start_up", number: "gc"}
    expected = [(each, 1, outcomes.get(each, "")) for each in range(40)]
    assert steps_of(summary) == expected
    tables = folders.latest(summary.parent).first.tables
    for own in (tables.all_recent(), tables.ranges("train").rows):
        assert [(row.number, row.steps, row.outcome) for row in own] == expected
        assert not any(row.replaces for row in own)


def test_a_continuation_row_hides_no_lost_step(tmp_path):
    rows = made_up_rows(40)
    summary = store(tmp_path / "run", rows, rows_a_file=20)
    path_of(summary, "rows", 1).write_bytes(packed(structs.replace(row, steps=0) for row in rows[:20]))
    assert sum(steps for _, steps, _ in steps_of(summary)) == 40


def places_of_numbers(value, path=()):
    """Of each list, only the first few items and the last."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from places_of_numbers(item, (*path, key))
    elif isinstance(value, list):
        for index in sorted({*range(len(value))[:3], *range(len(value))[-1:]}):
            yield from places_of_numbers(value[index], (*path, index))
    elif type(value) in (int, float):
        yield path


def with_value(text, path, value):
    lines = parent = list(map(json.loads, text.splitlines()))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["summary.json", "rollup", "recorded", "0000.rows"])
def test_a_crafted_number_gives_no_traceback(tmp_path, kind):
    file = path_of(stored(tmp_path, made_up_rows(12), run_ns=RUN_NS, threads=1, cores=1), kind)
    is_packed = kind != "summary.json"
    text = gzip.decompress(file.read_bytes()) if is_packed else file.read_bytes()
    chooser = random.Random(0)
    for path in places_of_numbers(list(map(json.loads, text.splitlines()))):
        for value in chooser.sample([0, -1, -(2**63), 2**63 - 1, 10**400, 1e308], 3):
            crafted = with_value(text, path, value)
            file.write_bytes(gzip.compress(crafted) if is_packed else crafted)
            command, *flags = chooser.choice(COMMANDS)
            log.forget_topics()
            result = CliRunner().invoke(main, [command, str(file.parent), *flags])
            assert isinstance(result.exception, SystemExit | None), (path, value, command)
            assert result.exit_code == 0 or len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"overhead_ns": 10**400}, "it has a number of over 64 bits"),
        ({"overall": [{"number": "1"}]}, "Expected `int`, got `str`"),
        ({"format": 5}, "needs a newer otelprof"),
    ],
)
def test_a_crafted_summary_is_named(summary, capfd, facts, words):
    summary.write_text(json.dumps(json.loads(summary.read_text()) | facts))
    result = CliRunner().invoke(main, ["summary", str(summary.parent)], catch_exceptions=False)
    said = capfd.readouterr().err
    assert (result.exit_code, f"{summary} is left out" in said, words in said) == (1, True, True)
