"""`otelprof export`."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pandas
import pytest
import torch
from click.testing import CliRunner
from support.jobs import free_port
from support.spans import steps_in

import otelprof
from otelprof.cli import main

DATA = Path(__file__).parents[1] / "data/format-1"


def export(run, kind, *flags, status=0):
    result = CliRunner().invoke(
        main, ["export", str(run), "--format", kind, *map(str, flags)], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


def test_csv_has_each_step_and_no_formula(record, tmp_path):
    names = ["=1+1", " @SUM(A1)", "-2", 'a,"b"\nc', "ünï"]
    with record() as run:
        for name in names:
            with otelprof.step(name), otelprof.phase("=own"):
                pass
    export(run.folder, "csv", "-o", tmp_path / "steps.csv")
    table = pandas.read_csv(tmp_path / "steps.csv", parse_dates=["end_time"])
    assert list(table.step_name) == ["'=1+1", "' @SUM(A1)", "'-2", *names[3:]]
    assert (
        list(table.time_ns)
        == [step.duration for step in run.steps]
        == list(table.filter(like="phase_").sum(axis=1))
    )
    assert (table.columns[0], "phase_=own_ns" in table, table.end_time.is_monotonic_increasing) == (
        "run_id",
        True,
        True,
    )


def test_csv_holds_nothing_that_a_terminal_obeys(record):
    name = "\x1b]0;title\x07\x9b31m\rover\b"
    with record() as run, pytest.raises(ValueError, match="title"), otelprof.step(name), otelprof.phase(name):
        raise ValueError(name)
    lines = export(run.folder, "csv").stdout.splitlines()
    assert [(line.isprintable(), r"\x1b]0;title\x07\x9b31m\rover\x08" in line) for line in lines] == [
        (True, True)
    ] * 2


def test_csv_of_format_1_leaves_empty_what_that_lacks(tmp_path):
    export(DATA / "two-ranks", "csv", "-o", tmp_path / "steps.csv")
    table = pandas.read_csv(tmp_path / "steps.csv")
    assert table.groupby("rank").time_ns.count().to_dict() == {0: 30, 1: 30}
    assert table.phase_forward_ns.isna().all()
    assert list(table[table.outcome.notna()].step) == [0, 21, 0, 20]


@pytest.mark.parametrize("run", ["gpu", "two-ranks"])
def test_perfetto_has_every_span_and_they_nest_on_each_track(run):
    events = json.loads(export(DATA / run, "perfetto").stdout)["traceEvents"]
    slices = [each for each in events if each["ph"] == "X"]
    assert sorted(each["name"] for each in slices) == sorted(
        span.name for step in steps_in(DATA / run) for span in step.walk()
    )
    open_ends = defaultdict(list)
    for each in sorted(slices, key=lambda each: (each["ts"], -each["dur"])):
        ends, start = open_ends[each["tid"]], round(1000 * each["ts"])
        ends[:] = [end for end in ends if end > start]
        assert all(start + round(1000 * each["dur"]) <= end for end in ends)
        ends.append(start + round(1000 * each["dur"]))
    tracks = {each["args"]["name"] for each in events if each["name"] == "thread_name"}
    assert ({"GPU 0 stream 7", "GPU 0 stream 8"} <= tracks) == (run == "gpu")


def test_otlp_sends_the_stored_spans_and_skips_a_line_that_is_cut_short(
    receiver, tmp_path, monkeypatch, capfd
):
    run = shutil.copytree(DATA / "two-ranks", tmp_path / "run")
    with open(next(run.glob("*.jsonl")), "a") as file:
        file.write('{"resourceSpans":[{"reso')
    for name, value in receiver.variables.items():
        monkeypatch.setenv(name, str(value))
    export(run, "otlp")
    sent, stored = (
        [span.proto for step in steps for span in step.walk()] for steps in (receiver.steps, steps_in(run))
    )
    assert sent == stored
    assert "cut short" in capfd.readouterr().err


def test_what_cannot_be_exported_says_why(record, monkeypatch):
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in export(DATA / "gpu", "otlp", status=2).stderr
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    with record() as run, otelprof.step("request"):
        torch.ones(1)
    assert "no traces" in export(run.folder, "perfetto", status=2).stderr


def test_a_collector_that_is_away_gives_status_1(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    export(DATA / "gpu", "otlp", "--wait", 0, status=1)
