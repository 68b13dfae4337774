"""Reading files as torch and its users really save them."""

import gzip
import json
import pickle
import random
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import BIN
from support.traces import BASE, document, event, kernel, launch, mark, op

from otelprof import _native

EVENTS = (
    mark(3, 0, 900),
    event("python_function", "NAME", 10, 500, note="NOTE", after=1),
    op("aten::mm", 20, 100),
    launch(50, 7),
    kernel("gemm", 70.003, 200.5, 7),
)
CLEAN = document(*EVENTS)


def outline(run):
    return [(span.name, span.start, span.end, span.attributes) for span in run.spans]


def resaved(change):
    return json.dumps({"traceEvents": [change(dict(each)) for each in EVENTS], "baseTimeNanoseconds": BASE})


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(CLEAN.encode()),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        json.dumps(json.loads(CLEAN), separators=(",", ":"), sort_keys=True),
        CLEAN.replace("}\n ]", "},\n ]"),
        CLEAN.replace('"traceEvents"', '"traceName": "C:\\out\\", "mine": {not json}, "traceEvents"'),
        CLEAN.replace('"after": 1', '"after": 1, "Process Group Description": ,'),
        CLEAN.replace("70.003", "7.0003e+1"),
        resaved(lambda each: {**each, "ts": str(each["ts"]), "tid": f"thread {each['tid']}"}),
    ],
    ids=range(10),
)
def test_the_way_it_was_saved_changes_nothing(content, imported):
    run = imported(content)
    assert (run.status, outline(run)) == (0, outline(imported(CLEAN)))
    assert run.one("gemm").start == BASE + 70_003


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "text",
    [
        r"lib\utils\model.py(12): forward",
        r"C:\new\train.py(3): run",
        "ends in a backslash\\",
        'say "hello"',
        '{"a": "1", "b": "2"}(12): forward',
        'a"}, b',
        '["x", "y"]',
        "tab\tand\nnewline\x01",
    ],
)
def test_text_that_torch_did_not_escape_keeps_its_characters(text, indent, imported):
    run = imported(
        document(*EVENTS, indent=indent).replace("NAME", text).replace("NOTE", text.replace("}, ", ""))
    )
    frame = run.one(text)
    assert (frame["kineto.note"], frame["kineto.after"]) == (text.replace("}, ", ""), 1)
    assert (len(run.spans), run.processes[0]["dropped"]) == (5, [])


def test_escapes_and_numbers_that_are_not_json(imported):
    name = 'é😀\n"\\'
    run = imported(
        CLEAN.replace('"NAME"', json.dumps(name + "\ud800"))
        .replace('"NOTE"', "-inf")
        .encode()
        .replace(b"gemm", b"g\xff")
    )
    assert run.one(name + "\ufffd")["kineto.note"] == float("-inf")
    assert run.one("g\ufffd").kind == "kernel"


def test_a_spoilt_event_costs_only_itself(imported):
    run = imported(
        CLEAN.replace('"name": "aten::mm"', '"name" ?? aten::mm').replace('"ts": 10,', '"ts": "soon",')
    )
    assert [span.name for span in run.spans] == ["train", "cudaLaunchKernel", "gemm"]
    assert "2 of its events could not be read" in run.said
    assert run.processes[0]["dropped"] == [["events", "unreadable", 2]]


def test_a_lost_base_time_is_pointed_out(imported):
    assert "Try --shift-to-now" in imported(CLEAN[:-50]).said


def read(*pieces):
    reader = _native.TraceReader()
    for piece in pieces:
        reader.feed(piece)
    profile = reader.finish()
    return profile.end_unix_ns, profile.cut_short, profile.unreadable


def test_a_file_cut_anywhere_gives_each_whole_event():
    text = json.dumps({"traceEvents": [op("a", n, 1, note='x"y') for n in range(3)]})
    ends = [at + 2 for at in range(len(text)) if text.startswith("}}", at)]
    for cut in range(ends[0], len(text)):
        assert read(text[:cut]) == (1000 * sum(end <= cut for end in ends), True, 0), text[:cut]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.text('"\\{}[],: \nab1', max_size=8), st.lists(st.integers(0, len(CLEAN)), max_size=6).map(sorted))
def test_where_the_pieces_fall_changes_nothing(name, cuts):
    text = CLEAN.replace("NAME", name)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(*pieces) == read(text)
    assert read(text)[0] == BASE + 900_000


LOOSELY_PACKED_SPACE = bytes(random.Random(0).choices(b" \t\r\n", k=40_000)).ljust(2**20)


def bomb(filler, mebibytes):
    packer = zlib.compressobj(wbits=31)
    head = packer.compress(b'{"traceEvents": [') + packer.flush(zlib.Z_FULL_FLUSH)
    return (
        head
        + (packer.compress(filler * (2**20 // len(filler))) + packer.flush(zlib.Z_FULL_FLUSH)) * mebibytes
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b" \n", "it is empty"),
        (b'{"schema": "1.1.1-chakra.0.0.4", "nodes": [{"id": 1}]}', "an execution trace"),
        (b'{"segments": [], "device_traces": [[]]}', "a memory snapshot"),
        (pickle.dumps({"segments": []}), "does not start as JSON"),
        (b"[[1, 2], [3, 4]]", "not a torch.profiler trace"),
        (b'[{"address": 1}]', "not a torch.profiler trace"),
        (b'{"traceEvents": []}', "holds no events"),
        (b"PK\x03\x04" + bytes(40), "a zip archive. Unpack it"),
        (gzip.compress(bytes(257) + b"ustar" + bytes(300)), "a tar archive. Unpack it"),
        (gzip.compress(CLEAN.encode())[:30] + bytes(300), "gzip data is broken"),
        (b'{"traceEvents": [{"args": ' + b"[" * 10**6, "nests over 100 levels"),
        (document(launch(0, 7), {**launch(0, 7), "pid": 11}).encode(), "merges several processes"),
        (CLEAN.encode() * 2, "goes on after the end"),
        (bomb(LOOSELY_PACKED_SPACE, 100), "64 MiB with no event"),
        (bomb(b'{"ph": "M", "name": "' + b"x" * 2000 + b'"},', 2000), "over 200 times its size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_and_the_others_are_imported(content, cause, tmp_path, imported):
    (tmp_path / "bad.json").write_bytes(content)
    (tmp_path / "good.json").write_text(CLEAN)
    run = imported.paths(tmp_path)
    (line,) = (line for line in run.said.splitlines() if "bad.json is not imported" in line)
    assert (cause in line, run.status, len(run.steps)) == (True, 1, 1), line


def test_paths_that_hold_nothing_or_too_much(tmp_path, imported):
    (tmp_path / "empty").mkdir()
    with open(tmp_path / "vast.json", "w") as sparse:
        sparse.write(CLEAN[:-30])
        sparse.truncate(65 * 2**30)
    run = imported.paths(tmp_path / "empty", tmp_path / "missing.json", tmp_path / "vast.json")
    assert run.status == 1
    for message in ("empty holds no", "missing.json is not imported: No such file", "limit of 64 GiB"):
        assert message in run.said


def test_on_a_terminal_messages_do_not_run_into_the_progress_bar(job):
    (job.folder / "trace.json").write_text(CLEAN)
    run = job.run(BIN / "otelprof", "import", "trace.json", FORCE_COLOR=1, TERM="xterm")
    erase_line = "\x1b[2K"
    assert "Importing" in run.stderr
    assert f"{erase_line}otelprof: traces to" in run.stderr
