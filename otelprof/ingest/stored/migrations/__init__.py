"""Opens what earlier releases stored. No other code knows their formats."""

import json
from pathlib import Path

import msgspec

from otelprof.ingest.stored.migrations import sentences, totals
from otelprof.ingest.stored.migrations.old_tables import OldTables, site_from_text
from otelprof.ingest.stored.table_files import Fetch
from otelprof.tables.process import Process


def process_of(text: bytes, format: int, file: Path, fetch: Fetch) -> Process:
    stored = json.loads(text)
    if format < 3:
        sentences.take_fields(stored)
    for frame in stored.get("compiled_frames", ()):
        frame["breaks"] = list(frame["breaks"].items())
    old = msgspec.convert(stored, totals.Summary, dec_hook=site_from_text)
    process = msgspec.convert(stored, Process, dec_hook=site_from_text)
    totals.add_as_rows(old, process)
    process.tables = OldTables(file, process, fetch, format, old)
    return process
