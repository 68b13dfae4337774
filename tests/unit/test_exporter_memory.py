"""The exporter's memory follows neither the length of a run nor the speed of its steps."""

import tracemalloc

import msgspec
import pytest
from support.jobs import eventually

import otelprof
from otelprof.daemon import files
from otelprof.daemon import table_keeper as history
from otelprof.export.report import ExportCounts
from otelprof.runtime import lifecycle
from otelprof.tables.rollup import Histories
from otelprof.tables.rows import Line, Row


@pytest.fixture
def traced():
    yield tracemalloc
    tracemalloc.stop()


def rows(numbers):
    """Each has a line and an op that no other has."""
    for number in numbers:
        lines = [Line(f"train.py:{number} in main", "", "", "other", False, 1000)]
        yield Row(
            number, "train", 1, 1000, phases_ns={"other": 1000}, lines=lines, ops_ns={f"op {number}": 1}
        )


def test_a_history_stops_growing():
    histories, sizes = Histories(), []
    # By the first of these, every coarse row has as many lines and ops as it can hold.
    for numbers in (range(2**13), range(2**13, 2**15)):
        histories.add(rows(numbers))
        kept = [*histories.by_name["train"].coarse(), *histories.recent("train")]
        sizes.append(sum(1 + len(row.lines) + len(row.ops_ns) for row in kept))
    assert sizes[1] <= sizes[0]


def test_a_backlog_of_rows_is_not_decoded_at_once(record, tmp_path, traced, monkeypatch):
    with record():
        report = lifecycle.THIS_PROCESS.session.recorded().report()
    monkeypatch.setattr("otelprof.findings.kinds.OF_HISTORY", ())
    monkeypatch.setattr("otelprof.tables.rollup._MUCH_ROOM", (16, 100))
    keeper = history.HistoryKeeper(ExportCounts(), is_live=True)
    for first in range(0, 10_000, 100):
        keeper.steps.add(msgspec.json.Encoder().encode_lines(rows(range(first, first + 100))))
    text_bytes = keeper.steps.waiting_bytes
    traced.start()
    keeper.update(tmp_path / "rank0.summary.json", report, last=False)
    # One copy of the text is made for the file. All the decoded rows would take several times as much.
    assert traced.get_traced_memory()[1] < 2 * text_bytes


def test_a_full_batch_of_rows_is_written_before_the_summary_is_due(record, monkeypatch):
    monkeypatch.setattr(files, "_SUMMARY_SECONDS", 3600)
    monkeypatch.setattr(history, "_BATCH_BYTES", 2000)
    # A slow step or a stall could cause a write of its own.
    with record(max_spans=1, slow_factor=1e6, stall_after="1h") as run:
        for _ in range(20):
            with otelprof.step():
                pass
        eventually(lambda: list(run.folder.rglob("*.rows")))
