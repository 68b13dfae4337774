"""The exporter's memory follows neither the length of a run nor the speed of its steps."""

import tracemalloc

import pytest
from msgspec.structs import replace
from support.jobs import eventually

import otelprof
from otelprof.daemon import files, table_keeper
from otelprof.export.report import ExportCounts
from otelprof.tables import encoding
from otelprof.tables.rollup import Rollup
from otelprof.tables.rows import Line, Row
from otelprof.tables.site import NO_SITE, Site


@pytest.fixture
def traced():
    yield tracemalloc
    tracemalloc.stop()


def rows(numbers):
    """Each has a line and an op that no other has."""
    for number in numbers:
        lines = [Line(Site("train.py", number, "main"), NO_SITE, "", "other", False, 1000)]
        yield Row(
            number, "train", 1, 1000, phases_ns={"other": 1000}, lines=lines, ops_ns={f"op {number}": 1}
        )


def test_a_rollup_stops_growing():
    rollup, sizes = Rollup(), []
    # By the first of these, every coarse row has as many lines and ops as it can hold.
    for numbers in (range(2**14), range(2**14, 2**16)):
        rollup.add(rows(numbers))
        (ranges,) = rollup.ranges()
        # The narrow early ranges are the exception: each doubling of the run adds 8, of two rows each.
        early = [row for row in ranges.rows if row.number < 8 * ranges.width]
        assert len(early) <= 2 * 8 * ranges.width.bit_length()
        kept = [*ranges.rows[len(early) :], *rollup.overall(), *rollup.recent]
        sizes.append(sum(1 + len(row.lines) + len(row.ops_ns) for row in kept))
    assert sizes[1] <= sizes[0]


def test_a_backlog_of_rows_is_not_decoded_at_once(tmp_path, traced):
    keeper = table_keeper.TableKeeper(ExportCounts(), is_live=True)
    text_bytes = 0
    for first in range(0, 10_000, 100):
        # The same rows each time, so that the rollup itself stays small.
        text = encoding.ENCODER.encode_lines([replace(row, number=first) for row in rows(range(100))])
        keeper.add_rows(text)
        text_bytes += len(text)
    traced.start()
    keeper.write(tmp_path / "rank0.summary.json", is_last=False)
    # One copy of the text is made for the file. All the decoded rows would take several times as much.
    assert traced.get_traced_memory()[1] < 2 * text_bytes


def test_a_full_batch_of_rows_is_written_before_the_summary_is_due(record, monkeypatch):
    monkeypatch.setattr(files, "_SUMMARY_SECONDS", 3600)
    monkeypatch.setattr(table_keeper, "_BATCH_BYTES", 2000)
    # A slow step or a stall could cause a write of its own.
    with record(max_spans=1, slow_factor=1e6, stall_after="1h") as run:
        for _ in range(20):
            with otelprof.step():
                pass
        eventually(lambda: list(run.folder.rglob("*.rows")))
