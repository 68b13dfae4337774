"""Stores made-up rows as an exporter would, and runs commands on them."""

import gzip
from collections import Counter

from click.testing import CliRunner
from msgspec import structs

from otelprof.cli import main
from otelprof.ingest.stored import summaries, table_files
from otelprof.tables import encoding
from otelprof.tables.process import Process, StepFacts
from otelprof.tables.rollup import Rollup


def output(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def packed(lines):
    return gzip.compress(encoding.ENCODER.encode_lines(lines), compresslevel=1)


def rollup_of(rows):
    rollup = Rollup()
    rollup.add(map(structs.replace, rows))
    return rollup


def store(folder, rows, recorded=(), rows_a_file=25_000, **facts):
    """One process, whose steps are all called `train`. Returns the path of its summary."""
    rollup = rollup_of(rows)
    steps = [row for row in rows if not row.replaces]
    timed = [row.time_ns for row in steps if row.is_timed]
    usual_facts = {
        "run_id": folder.name,
        "service": "train",
        "torch_version": "2.13.0",
        "overall": rollup.overall(),
        "last_number": steps[-1].number,
        "steps": {
            "train": StepFacts(sorted(Counter(timed).items()), len(steps), longest_ns=max(timed, default=0))
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    summary = folder / "rank0-node-1.summary.json"
    summary.write_bytes(summaries.encoded(Process(**usual_facts | facts)))
    table_files.path_of(summary, "rollup").write_bytes(packed(rollup.ranges()))
    if recorded:
        table_files.path_of(summary, "recorded").write_bytes(table_files.recorded_as_stored(recorded))
    for number, start in enumerate(range(0, len(rows), rows_a_file)):
        table_files.path_of(summary, "rows", number).write_bytes(packed(rows[start : start + rows_a_file]))
    return summary
