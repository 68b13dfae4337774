"""A bad file is refused, or costs only its damaged part, within limits on memory and time."""

import csv
import gzip
import json
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys

import duckdb
import pytest
from click.testing import CliRunner
from support.jobs import ROOT

import otelprof
from otelprof import _native
from otelprof.cli import main
from otelprof.core import log
from otelprof.ingest import pickles

# Runs commands in turn, each with 10 s of CPU, and prints the status and the messages of each.
LIMITED = """
import json, resource, sys, time
from click.testing import CliRunner
from otelprof.cli import main
from otelprof.core import log

setup, commands = json.load(sys.stdin)
exec(setup)
for arguments in commands:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10, resource.RLIM_INFINITY))
    said = []
    log.forget_topics()
    with log.shown_by(said.append):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    print(json.dumps([result.exit_code, "\\n".join([*said, result.stderr])]), flush=True)
"""
ONE_GIB = "resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
DEEP = b"[" * 200_000


def under_limits(commands, setup=ONE_GIB):
    done = subprocess.run(
        [sys.executable, "-c", LIMITED],
        input=json.dumps([setup, commands], default=str),
        capture_output=True,
        text=True,
        # Each arena reserves address space, and their number grows with the cores.
        env=os.environ | {"MALLOC_ARENA_MAX": "1"},
    )
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0, (commands[len(results) :][:1], done.stderr)
    return results


def check_summaries(folder, cases):
    """Each case has a file's content, and the words of its refusal, or None if it is read."""
    for name, (content, _) in cases.items():
        (folder / name).write_bytes(content)
    results = under_limits([["summary", folder / name] for name in cases])
    for (name, (_, words)), (status, said) in zip(cases.items(), results, strict=True):
        assert (status, (words or "") in said) == (1 if words else 0, True), (name, said)


def dump_with(opcodes):
    return b"\x80\x04}(\x8c\x07entries]\x8c\x05other" + opcodes + b"u."


def test_pickles(tmp_path):
    frames = [{"name": "f", "filename": "a.py", "line": 1}] * 20_000
    entry = {"process_group": ("0", ""), "profiling_name": "nccl:all_reduce", "collective_seq_id": 1}
    event = {"action": "alloc", "addr": 1, "size": 8}
    block = {"state": "active_allocated", "size": 8}
    segment = {"device": 0, "address": 0, "total_size": 8, "blocks": [block] * 20_000}
    doubled, hidden = [], []
    for _ in range(30):
        doubled, hidden = [doubled, doubled], [{"frames": hidden}, {"frames": hidden}]
    cycle = []
    cycle.append(cycle)
    huge = struct.pack("<Q", 2**40)

    def dump(entries, **others):
        return pickle.dumps({"entries": entries, **others})

    def snapshot(events, segments=()):
        return pickle.dumps({"segments": segments, "device_traces": [events]})

    cases = {
        "memo_index": (dump_with(b"Nr" + struct.pack("<I", 2**27)), "damaged at byte"),
        "memo_missing": (dump_with(b"h\x05"), "damaged at byte"),
        "frame_length": (dump_with(b"\x95" + huge), "cut short"),
        "across_frames": (dump_with(b"\x95" + struct.pack("<Q", 2) + b"J\0\0\0\0"), "damaged at byte"),
        "text_length": (dump_with(b"X\xff\xff\xff\x7f"), "cut short"),
        "bytes_length": (dump_with(b"\x8e" + huge), "torch does not write"),
        "bytearray_length": (dump_with(b"\x96" + huge), "torch does not write"),
        "long_length": (dump_with(b"\x8b\xff\xff\xff\x7f"), "torch does not write"),
        "deep_tuples": (dump_with(b")" + b"\x85" * 10**6), "nests over 100"),
        "deep_lists": (dump_with(b"]" * 1000 + b"a" * 999), "nests over 100"),
        "deep_marks": (dump_with(b"(" * 10**6), "nests over 100"),
        "empty_dicts": (dump_with(b"](" + b"}" * 10**7 + b"e"), "too many lists and dicts"),
        "doubled": (dump([], other=doubled), "expand"),
        "tuple_key": (dump([], other={(1, 2): 0}), "neither text nor a number"),
        "colliding_keys": (dump([], other={n * (2**61 - 1): 0 for n in range(100)}), "over 64 bits"),
        "cycle": (dump(cycle), "contains itself"),
        "shared_sizes": (dump([entry | {"input_sizes": [[1]] * 20_000}] * 20_000), "expand"),
        "shared_text": (dump([entry | {"state": "x" * 10**6}] * 20_000), "expand"),
        "long_shape": (dump([entry | {"input_sizes": [[2**62] * 10**5]}]), "length <= 64"),
        "shared_blocks": (snapshot([], [segment] * 20_000), "expand"),
        "hidden_in_frames": (
            snapshot([event | {"frames": [frames[0] | {"line": hidden}]}]),
            "Expected `int`",
        ),
        "shared_stack_of_entries": (dump([entry | {"frames": frames} for _ in range(10_000)]), None),
        "shared_stack_of_events": (snapshot([event | {"frames": frames} for _ in range(10_000)]), None),
    }
    check_summaries(tmp_path, cases)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_are_read_in_every_protocol(tmp_path, protocol):
    shared = {"text": "é" * 100_000, 5: [None, True, 1.5, -(2**63), 2**64 - 1, 300, 70_000]}
    content = [shared, shared, (), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), [[n] for n in range(3000)]]
    (tmp_path / "file").write_bytes(pickle.dumps(content, protocol))
    assert pickles.read(tmp_path / "file") == content


def test_the_check_of_a_pickle_survives_any_changed_byte():
    chooser, sound = (
        random.Random(0),
        pickle.dumps({"frames": [{"a": (1, 2.0, "b" * 70)}] * 3, "c": [[], {}]}),
    )
    refused = 0
    for _ in range(20_000):
        content = bytearray(sound)
        content[chooser.randrange(len(sound))] = chooser.choice(
            [chooser.choice(sound), chooser.randrange(256)]
        )
        try:
            _native.check_pickle_limits(bytes(content))
        except ValueError:
            refused += 1
    assert 2000 < refused < 20_000


def test_json_dumps_and_trace_files(tmp_path):
    def dump(groups, **changed):
        entry = {"profiling_name": "nccl:all_reduce", "collective_seq_id": 1, **changed}
        entries = [entry | {"process_group": [str(number), ""]} for number in range(groups)]
        return json.dumps({"entries": entries}).encode()

    start, event = b'{"traceEvents": [', b'{"ph": "X", "name": "a", "ts": 1, "dur": 1},'
    cases = {
        "deep_dump": (b'{"entries": ' + DEEP, "nests too deep"),
        "many_groups": (dump(30_000), None),
        "huge_number": (dump(1, time_created_ns=10**400), "Expected `int` <="),
        "deep_trace": (gzip.compress(start + b'{"args": ' + DEEP), "nests over 100"),
        "packed_events": (gzip.compress(start) + gzip.compress(event * 10**5) * 1000, "over 200 times"),
        "empty_members": (gzip.compress(b"") * 10**5, "it is empty"),
        "endless_name": (
            gzip.compress(start + b'{"name": "') + gzip.compress(b"x" * 2**22) * 1000,
            "200 times",
        ),
        "scanned_again": (start + event + b'{"name": "a" b,' * 10**5 + b'", "ts": 1 "}]}', "too much of it"),
        "all_damaged": (start + event + b'{"ph": 1 "x",' * 10**6, "too much of it"),
    }
    check_summaries(tmp_path, cases)


@pytest.fixture
def run(tmp_path):
    """A run of 180 steps. Rank 0's 90 rows are in three gzip members, and it has three rows of ops."""
    run = shutil.copytree(ROOT / "tests/data/format-2/two-ranks", tmp_path / "run")
    rows = rows_file(run)
    lines = gzip.decompress(rows.read_bytes()).splitlines(keepends=True)
    rows.write_bytes(b"".join(gzip.compress(b"".join(lines[start:][:30])) for start in (0, 30, 60)))
    texts = dict.fromkeys(
        ["name", "outcome", "op", "caller", "shapes", "dtypes", "module", "site", "library_site", "phase"],
        "a",
    )
    op = texts | dict.fromkeys(["number", "calls", "host_ns", "device_ns", "flops", "bytes"], 1)
    rows.with_suffix(".ops").write_bytes(gzip.compress((json.dumps(op) + "\n").encode() * 3))
    log.forget_topics()
    return run


def rows_file(run):
    return next(run.glob("rank0*.rows"))


def summary_file(run):
    return next(run.glob("rank0*.summary.json"))


def output(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def exported_steps(run):
    rows = csv.DictReader(output("export", run, "--format", "csv").splitlines())
    return [(int(row["step"]), int(row["steps"])) for row in rows if row["rank"] == "0"]


DAMAGE = {
    "cut": lambda line: line[:40],
    "not_utf8": lambda line: line.replace(b'"name":', b'"name":"\xff","x":'),
    "wrong_type": lambda line: line.replace(b'"number":', b'"number":[],"x":'),
    "huge_number": lambda line: line.replace(b'"number":', b'"number":' + b"9" * 30),
    "lost_key": lambda line: line.replace(b'"number"', b'"nunber"'),
    "not_an_object": lambda line: b"null",
    "deep": lambda line: b'{"x":' + DEEP + b"]" * len(DEEP) + b"}",
}


def damage_second_line(file, damage):
    lines = gzip.decompress(file.read_bytes()).split(b"\n")
    lines[1] = damage(lines[1])
    file.write_bytes(gzip.compress(b"\n".join(lines)))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_line_costs_only_its_row(run, capfd, damage):
    expected = exported_steps(run)
    del expected[1]
    for suffix in (".rows", ".ops"):
        damage_second_line(rows_file(run).with_suffix(suffix), DAMAGE[damage])
    assert exported_steps(run) == expected
    assert capfd.readouterr().err.count("each line that is damaged is left out") == 1
    log.forget_topics()
    counts = otelprof.load(run).sql("SELECT (SELECT count(*) FROM steps), (SELECT count(*) FROM ops)")
    assert counts.fetchall() == [(179, 2)]
    said = capfd.readouterr().err.splitlines()
    assert [line.split()[1] for line in said] == [
        str(rows_file(run).with_suffix(s)) for s in (".rows", ".ops")
    ]


def test_parquet_and_the_report_pass_over_damaged_lines(run, tmp_path, capfd):
    spans = otelprof.load(run).sql("SELECT count(*) FROM spans").fetchall()
    damage_second_line(rows_file(run), DAMAGE["cut"])
    traces = next(run.glob("rank0*.jsonl"))
    sound = traces.read_bytes()
    huge_time = sound.split(b"\n")[0].replace(b'"endTimeUnixNano":"', b'"endTimeUnixNano":"9')
    traces.write_bytes(b'{"x":' + DEEP + b"\n\xff\n" + huge_time + b"\n" + sound)
    output("export", run, "--format", "parquet", "-o", tmp_path / "tables")
    counts = [
        duckdb.sql(f"SELECT count(*) FROM '{tmp_path}/tables/{name}.parquet'") for name in ("steps", "spans")
    ]
    assert [count.fetchall() for count in counts] == [[(179,)], spans]
    output("report", run, "-o", tmp_path / "report.html")
    output("export", run, "--format", "perfetto")
    assert len(capfd.readouterr().err.splitlines()) == 2


@pytest.mark.parametrize("offset", [0, 3, 200, -6], ids=["mark", "flags", "data", "checksum"])
def test_a_damaged_gzip_member_costs_only_its_rows(run, capfd, offset):
    ops = rows_file(run).with_suffix(".ops")
    line = gzip.decompress(ops.read_bytes()).splitlines(keepends=True)[0]
    members = [
        bytearray(
            gzip.compress(b"".join(line.replace(b": 1", b": %d" % n) for n in range(start, start + 50)))
        )
        for start in (0, 50, 100)
    ]
    members[1][offset] ^= 0xFF
    ops.write_bytes(b"".join(members))
    found = otelprof.load(run).sql("SELECT number FROM ops ORDER BY 1").fetchall()
    assert [number for (number,) in found] == [*range(50), *range(100, 150)]
    assert capfd.readouterr().err.count("a part of it is damaged") == 1


def test_the_files_of_a_stored_run(run, tmp_path):
    def append(suffix, content):
        def change(copy):
            with open(next(copy.glob(f"rank0*{suffix}")), "ab") as file:
                file.write(content)

        return change

    def replace(suffix, write):
        def change(copy):
            # Coarse rows are read only where rows are missing.
            rows_file(copy).write_bytes(b"")
            (file := next(copy.glob(f"rank0*{suffix}"))).unlink()
            write(file)

        return change

    def sparse(file):
        with open(file, "wb") as opened:
            opened.truncate(2**31)

    def edit(**fields):
        return lambda copy: summary_file(copy).write_text(json.dumps(stored | fields))

    stored = json.loads(summary_file(run).read_text())
    groups = [
        {"name": str(n), "description": "", "members": "0-999999", "is_on_device": False, "launched": 1}
        for n in range(1000)
    ]
    cases = [
        (append(".rows", gzip.compress(b" " * 2**22) * 1000), "over 200 times its size"),
        (append(".rows", gzip.compress(b"x\n" * 2**22)), "damaged"),
        (append(".rows", b"\x1f\x8b\x08\x08" * 10**5), "cannot be read whole"),
        (replace(".rows", os.mkfifo), "not a regular file"),
        (replace(".jsonl", sparse), "cut short or damaged"),
        (replace(".periods", sparse), "over the limit"),
        (replace(".periods", lambda file: file.write_bytes(DEEP)), "it is damaged"),
        (replace(".summary.json", sparse), "over the limit"),
        (replace(".summary.json", lambda file: file.symlink_to("/dev/zero")), "not a regular file"),
        (replace(".summary.json", lambda file: file.write_bytes(b'{"x":' + DEEP)), "not an otelprof summary"),
        (edit(trail={"groups": groups}), "members in all"),
        (edit(steps={str(n): stored["steps"]["train"] for n in range(200)}), "names of steps"),
        (edit(world_size=2**62), ""),
    ]
    commands = []
    for number, (change, _) in enumerate(cases):
        change(copy := shutil.copytree(run, tmp_path / str(number)))
        commands.append(["report", copy, "-o", tmp_path / "report.html"])
    for (_, words), (status, said) in zip(cases, under_limits(commands), strict=True):
        assert (status, words in said) == (0, True), said


def test_the_command_limits_memory_that_duckdb_does_not_count(run):
    statements = [
        "SELECT median(range) FROM range(1000000000)",
        "SELECT length(repeat('x', 1000000000 + number)) FROM steps",
        "SELECT len(range(1000000000 + number)) FROM steps",
        "SELECT count(*) FROM steps",
    ]
    setup = "import otelprof.reading.query; otelprof.reading.query._QUERY_BYTES = 2**26"
    results = under_limits([["query", run, statement] for statement in statements], setup)
    assert [(status, "limit on memory" in said) for status, said in results] == [(2, True)] * 3 + [(0, False)]
