"""A long run on many ranks. It is made from a real one of a few steps, whose rows are repeated."""

import gzip
import os
import random
from unittest import mock

import msgspec
from otelprof.model.samples import add_samples

import otelprof
from benchmarks import workloads
from otelprof.ingest.stored import folders, summaries
from otelprof.ingest.stored import table_files as history
from otelprof.tables.collectives import Sums
from otelprof.tables.rollup import Histories

# What a process keeps at most.
_ROWS_A_FILE, _FILES = 25_000, 5
LATE_RANK = 17


def record(folder, step, steps, **options):
    with mock.patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=""), otelprof.profile(dir=folder, **options):
        for _ in range(steps):
            step()
    return folders.latest(folder).first


def make(folder, steps, ranks):
    """The ranks share their files through links. One of them is late from the middle on."""
    real = record(folder / "real", workloads.transformer().step, 60)
    rows, chooser = list(real.tables.steps())[4:], random.Random(0)
    real.steps["train"].steps, real.steps["train"].start_up_ns = steps, {}
    for role, phase in (("late", "data"), ("waits", "collective")):
        histories, made = Histories(), []
        for number in range(steps):
            row, wait = chooser.choice(rows), int(chooser.gauss(8e6 * (2 * number > steps), 1e5)) + 10**6
            phases, end = {**row.phases_ns, phase: wait}, (number + 1) * 10**8
            times = [10**6] * 7 + [wait if role == "waits" else 10**6]
            made.append(
                msgspec.structs.replace(
                    row,
                    number=number,
                    end_unix_ns=end,
                    phases_ns=phases,
                    time_ns=row.time_ns + wait,
                    collectives=[Sums("0", "all_reduce", ranks, 8, 2**27, sum(times), times)],
                )
            )
        histories.add(made)
        (folder / f"{role}.periods").write_bytes(
            msgspec.json.encode([each.folded() for each in histories.by_name.values()])
        )
        (folder / f"{role}.sampled").write_bytes(msgspec.json.encode(add_samples({}, made)))
        for file in range(-(-steps // _ROWS_A_FILE))[-_FILES:]:
            text = msgspec.json.Encoder().encode_lines(made[file * _ROWS_A_FILE :][:_ROWS_A_FILE])
            (folder / f"{role}.{file:04}.rows").write_bytes(gzip.compress(text, 4))
    run = folder / "large"
    run.mkdir()
    for rank in range(ranks):
        summary = run / f"rank{rank}-host-{rank}.summary.json"
        process = msgspec.structs.replace(real, rank=rank, world_size=ranks, pid=rank)
        summary.write_bytes(msgspec.json.encode(summaries.as_stored(process)))
        for file in folder.glob("late.*" if rank == LATE_RANK else "waits.*"):
            history.path_of(summary, file.name.partition(".")[2]).symlink_to(file)
    return run, real
