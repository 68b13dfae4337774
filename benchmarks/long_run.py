"""A long run on many ranks. It is made from a real one of a few steps, whose rows are repeated."""

import math
import os
import random
from collections import Counter
from unittest import mock

from msgspec import structs

import otelprof
from benchmarks import workloads
from otelprof.daemon.detector_schedule import DetectorSchedule
from otelprof.daemon.row_appender import Piece, RowAppender
from otelprof.export.report import ExportCounts
from otelprof.ingest.stored import folders, summaries, table_files
from otelprof.tables import encoding
from otelprof.tables.collectives import Sums
from otelprof.tables.rollup import Rollup
from otelprof.tables.step_tables import Tables

_ROWS_A_WRITE = 1000
LATE_RANK = 17


def record(folder, step, steps, **options):
    with mock.patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=""), otelprof.profile(dir=folder, **options):
        for _ in range(steps):
            step()
    return folders.latest(folder).first


def make(folder, steps, ranks):
    """The ranks share their files through links. One of them is late from the middle on."""
    real = record(folder / "real", workloads.transformer().step, 60)
    roles = {
        role: _store(real, folder / f"{role}.summary.json", _rows(real, role, steps, ranks), ranks)
        for role in (("waits", "late") if ranks > LATE_RANK else ("waits",))
    }
    run = folder / "large"
    run.mkdir()
    for rank in range(ranks):
        role, summary = "late" if rank == LATE_RANK else "waits", run / f"rank{rank}-host-{rank}.summary.json"
        summary.write_bytes(summaries.encoded(structs.replace(roles[role], rank=rank, pid=rank)))
        for file in folder.glob(f"{role}.*"):
            table_files.path_of(summary, file.name.partition(".")[2]).symlink_to(file)
    return run, real


def _rows(real, role, steps, ranks):
    usual, chooser = [row for row in real.tables.steps() if not row.outcome], random.Random(0)
    for number in range(steps):
        row, wait = chooser.choice(usual), int(chooser.gauss(8e6 * (2 * number > steps), 1e5)) + 10**6
        times = [10**6] * 7 + [wait if role == "waits" else 10**6]
        yield structs.replace(
            row,
            number=number,
            end_unix_ns=(number + 1) * 10**8,
            phases_ns={**row.phases_ns, "collective" if role == "waits" else "data": wait},
            time_ns=row.time_ns + wait,
            collectives=[Sums("0", "all_reduce", ranks, 8, 2**27, sum(times), times)],
        )


def _store(real, summary, rows, ranks):
    """Writes the tables as an exporter does, and returns their process, which has the exporter's cache."""
    rows, rollup, appender = list(rows), Rollup(), RowAppender("rows", ExportCounts(), is_live=True)
    for start in range(0, len(rows), _ROWS_A_WRITE):
        batch = rows[start : start + _ROWS_A_WRITE]
        rollup.add(batch)
        appender.add(Piece(encoding.ENCODER.encode_lines(batch), len(batch)))
        appender.append(summary)
    for step in real.tables.all_recorded():
        rollup.add_recorded(step)
    table_files.path_of(summary, "rollup").write_bytes(table_files.as_stored(rollup.ranges()))
    table_files.path_of(summary, "recorded").write_bytes(table_files.recorded_as_stored(rollup.recorded()))
    # A process keeps the times of a long run's steps in buckets of about this width.
    times = Counter(round(1.01 ** round(math.log(row.time_ns, 1.01))) for row in rows)
    facts = structs.replace(
        real.steps["train"],
        steps=len(rows),
        times_ns=sorted(times.items()),
        longest_ns=max(row.time_ns for row in rows),
    )
    process = structs.replace(
        real,
        world_size=ranks,
        overall=rollup.overall(),
        steps={"train": facts},
        last_number=len(rows) - 1,
        run_ns=real.run_ns | {"steps": sum(row.time_ns for row in rows)},
        incidents=[],
        cache=None,
    )
    process.tables = Tables.of(rollup)
    detectors = DetectorSchedule(logs=False, earlier=[])
    detectors.note_new_facts()
    detectors.run(lambda: process, is_last=True, must_yield=lambda: False)
    return structs.replace(process, cache=detectors.current_cache())
