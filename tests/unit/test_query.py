"""SQL over a run's tables."""

import json
import re
import shutil
import subprocess
import sys

import duckdb
import pytest
import torch
from click.testing import CliRunner
from support.jobs import ROOT
from support.models import Training

import otelprof
from otelprof.cli import main
from otelprof.core.errors import QueryError

DATA = ROOT / "tests/data"
EXAMPLES = re.search(r"```sql\n(.*?)```", (ROOT / "docs/queries.md").read_text(), re.DOTALL)[1].split("\n\n")


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def query(run, sql, *flags):
    return json.loads(command("query", run, sql, "--json", *flags).stdout)


@pytest.fixture
def runs(tmp_path, exporter_on_a_thread):
    """One with deep steps, and one of two ranks."""
    with otelprof.profile(run_id="deep", level="deep"):
        Training().run(12)
    shutil.copytree(DATA / "format-2/two-ranks", tmp_path / "out/two-ranks")
    return tmp_path / "out"


@pytest.mark.slow
def test_each_example_of_the_manual_has_an_answer(runs):
    loaded = otelprof.load(runs)
    assert [bool(loaded.sql(each).fetchall()) for each in EXAMPLES] == [True] * 10
    assert loaded.sql("SELECT DISTINCT run_id FROM steps ORDER BY 1").fetchall() == [
        ("deep",),
        ("two-ranks",),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deep", "two-ranks"])
def test_queries_give_the_figures_of_the_summary(runs, name):
    run = otelprof.load(runs / name)
    (steps,) = run.summary["steps"]
    assert run.summary == json.loads(command("summary", runs / name, "--json").stdout)
    assert run.sql("SELECT sum(steps) FROM steps WHERE rank = 0").fetchall() == [(steps["count"],)]
    timed = "SELECT median(time_ns), max(time_ns), avg(time_ns) FROM steps WHERE outcome <> 'start_up'"
    expected = [steps["percentiles_ns"]["p50"], steps["percentiles_ns"]["max"], steps["mean_ns"]]
    assert run.sql(timed).fetchall()[0] == pytest.approx(expected, abs=1)
    usual = "(SELECT sum(steps) FROM steps WHERE outcome = '')"
    phases = run.sql(f"SELECT phase, sum(time_ns) / {usual} FROM phases WHERE outcome = '' GROUP BY 1")
    assert dict(phases.fetchall()) == pytest.approx(steps["phase_ns_per_step"])
    assert [title for (title,) in run.sql("SELECT title FROM findings").fetchall()] == [
        each["title"] for each in run.summary["findings"]
    ]


@pytest.mark.parametrize("name", ["deep", "two-ranks"])
def test_the_profile_adds_up_to_the_run_and_to_each_phase(runs, name):
    run = otelprof.load(runs / name)
    parts = run.sql("SELECT part, sum(host_ns) / count(DISTINCT rank) FROM profile GROUP BY part").fetchall()
    expected = {part: time for part, time in run.summary["run_ns"].items() if time}
    assert dict(parts) == pytest.approx(expected, rel=1e-3, abs=1000)
    by_phase = "SELECT phase, sum({}) FROM {} WHERE outcome = '' GROUP BY phase"
    assert dict(run.sql(by_phase.format("host_ns", "profile")).fetchall()) == pytest.approx(
        dict(run.sql(by_phase.format("time_ns", "phases")).fetchall()), abs=200
    )
    assert run.sql("SELECT min(host_ns) >= 0 AND min(device_ns) >= 0 FROM profile").fetchall() == [(True,)]


def test_the_profile_has_places_and_null_where_they_are_unknown(runs):
    rows = query(runs / "deep", "FROM profile", "--limit", 100_000)
    assert " ".join(rows[0]) == (
        "run_id attempt rank pid part name number steps outcome phase site library_site module op kernel "
        "host_ns device_ns file line function"
    )
    assert not any(value == "" for row in rows for key, value in row.items() if key != "outcome")
    outside_steps = next(row for row in rows if row["part"] == "after_last_step")
    assert [outside_steps[key] for key in ("name", "number", "steps", "outcome", "site")] == [None] * 5
    products = [row for row in rows if (row["op"], row["outcome"]) == ("aten::addmm", "")]
    assert {(row["phase"], row["function"], row["kernel"]) for row in products} == {
        ("forward", "Training.loss", None)
    }
    assert all(row["module"] and row["file"].endswith("/support/models.py") for row in products)
    assert all(row["site"] == f"models.py:{row['line']} in Training.loss" for row in products)


def test_the_profile_has_the_device_time_of_the_summary():
    run = otelprof.load(DATA / "format-3/gpu")
    on_device = run.sql(
        "SELECT sum(device_ns) / any_value(steps) FROM profile WHERE outcome = '' AND op IS NOT NULL"
    )
    ops = run.summary["steps"][0]["ops"]
    assert on_device.fetchall() == [(pytest.approx(sum(op["gpu_ns_per_step"] for op in ops), rel=0.01),)]


def test_ops_have_their_shapes_modules_and_forward_lines(runs):
    rows = query(runs / "deep", "SELECT * FROM ops WHERE number = 5 AND op IN ('aten::addmm', 'aten::mm')")
    forward = {(each["module"], each["site"]) for each in rows if each["phase"] == "forward"}
    assert {(each["module"], each["site"]) for each in rows if each["phase"] == "backward"} == forward
    assert all(re.fullmatch(r"models.py:\d+ in Training.loss", site) for _, site in forward)
    assert all(
        each["flops"] and each["shapes"].startswith("[[") and "float" in each["dtypes"] for each in rows
    )


def test_a_trace_file_is_covered_whole(tmp_path):
    with torch.profiler.profile(record_shapes=True) as profile:
        for size in range(1, 1500):
            torch.ones(size, 2) @ torch.ones(2, 3)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    (row,) = query(
        tmp_path / "trace.json",
        "SELECT count(DISTINCT shapes) n, sum(flops) f FROM ops WHERE op = 'aten::mm'",
    )
    assert row == {"n": 1499, "f": 12 * sum(range(1500))}


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT nothing FROM steps", "nothing"),
        ("", "one SELECT"),
        ("DELETE FROM steps", "cannot write"),
        ("WITH gone AS (DELETE FROM steps RETURNING 1) FROM gone", "cannot write"),
        ("COPY steps TO 'stolen.csv'", "cannot write"),
        ("CREATE TABLE own AS SELECT 1; SELECT 1", "cannot write"),
        ("SET enable_external_access = true", "cannot write"),
        ("SELECT * FROM read_text('own.txt')", "disabled"),
        ("FROM glob('*')", "disabled"),
    ],
)
def test_a_mistake_or_a_write_gets_a_clear_error(sql, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.txt").write_text("secret")
    result = command("query", DATA / "format-2/two-ranks", sql)
    assert (result.exit_code, words in result.stderr, result.stdout) == (2, True, "")
    assert [each.name for each in tmp_path.iterdir()] == ["own.txt"]


WRITES = [
    "WITH gone AS (DELETE FROM steps RETURNING 1) SELECT count(*) FROM gone",
    "WITH more AS (INSERT INTO steps FROM steps RETURNING 1) SELECT 1",
    "WITH changed AS (UPDATE steps SET time_ns = 0 RETURNING 1) FROM changed",
    "FROM query('WITH gone AS (DELETE FROM steps RETURNING 1) FROM gone')",
]


def test_nothing_changes_a_loaded_run():
    run, check = otelprof.load(DATA / "format-2"), "SELECT count(*), sum(time_ns) FROM steps"
    earlier = run.sql(check)
    before = earlier.fetchall()
    for sql in WRITES:
        with pytest.raises((QueryError, duckdb.Error)):
            run.sql(sql).fetchall()
    for write in (
        lambda relation: relation.insert_into("steps"),
        lambda relation: relation.create("copied"),
        lambda relation: relation.query("own", "DELETE FROM steps"),
        lambda relation: relation.query("own", "DROP TABLE steps"),
    ):
        with pytest.raises(duckdb.TransactionException):
            write(run.sql("FROM steps"))
    # A temporary view hides a table only from the relation that made it.
    run.sql("FROM steps LIMIT 1").query("steps", "SELECT 1").fetchall()
    assert run.sql(check).fetchall() == earlier.fetchall() == before


def test_a_query_has_a_limit_on_memory(monkeypatch):
    monkeypatch.setattr("otelprof.reading.query._QUERY_BYTES", 2**25)
    run = otelprof.load(DATA / "format-2/two-ranks")
    with pytest.raises(duckdb.OutOfMemoryException):
        run.sql("SELECT median(range) FROM range(100000000)").fetchall()
    assert run.sql("SELECT count(*) FROM steps").fetchall() == [(180,)]


def test_output_is_capped_says_so_and_stays_text(capfd):
    run = DATA / "format-2/two-ranks"
    assert len(query(run, "FROM range(1000000000)", "--limit", 7)) == 7
    assert "cut to its first 7 rows" in capfd.readouterr().err
    assert command("query", run, "SELECT chr(27) || '[2J' AS a").stdout == "a\n\\x1b[2J\n"
    assert query(run, "SELECT 'nan'::DOUBLE a, 1.5 b, [1] c") == [{"a": None, "b": 1.5, "c": [1]}]
    assert "wait_ns BIGINT" in " ".join(command("query", run).stdout.split())


@pytest.mark.slow
def test_parquet_has_the_same_tables_and_load_needs_no_torch(tmp_path):
    command("export", DATA / "format-1/two-ranks", "--format", "parquet", "-o", tmp_path / "tables")
    counts = {
        file.stem: duckdb.sql(f"SELECT count(*) FROM '{file}'").fetchall()[0][0]
        for file in tmp_path.glob("tables/*")
    }
    assert counts == {
        name: query(DATA / "format-1/two-ranks", f"SELECT count(*) n FROM {name}")[0]["n"] for name in counts
    }
    assert len(counts) == 9
    run = str(DATA / "format-2/two-ranks")
    code = (
        f"import gc, sys, otelprof; found = otelprof.load({run!r}).sql('FROM steps'); "
        "gc.collect(); assert len(found.fetchall()) == 180 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
