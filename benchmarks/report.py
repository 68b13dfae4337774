"""The report of a million steps on 64 ranks: its size and times, and panning 20,000 spans.

The run is made from a real one of a few steps, whose rows and traces are repeated. It needs `chromium`.
"""

import gzip
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import torch
from otelprof.model.run_files import RunFiles
from playwright.sync_api import sync_playwright

import otelprof
from benchmarks import harness, workloads
from otelprof.model import history_files, stored
from otelprof.model.history import Histories, Row

_STEPS, _RANKS = 1_000_000, 64
# What a process keeps at most: five files of rows, and eight of traces.
_ROWS, _TRACE_FILES, _TRACE_FILE_BYTES = 125_000, 8, 27 * 2**20
_PAN = """async () => {
  const canvas = document.querySelector(".timeline canvas"), gaps = [];
  const press = (key) => canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
  press("w");
  for (let frame = 0, last = performance.now(); frame < 240; frame++) {
    press(frame % 8 < 4 ? "d" : "a");
    await new Promise(requestAnimationFrame);
    gaps.push(-last + (last = performance.now()));
  }
  return gaps;
}"""


def _record(folder, step, steps, **options):
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"], endpoint = "", os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
    with otelprof.profile(dir=folder, **options):
        for _ in range(steps):
            step()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
    return RunFiles.of_latest(folder).files[0]


def _large_run(folder):
    """All ranks share one history and one set of traces, through links. Rank 17 is late."""
    real = _record(folder / "real", workloads.transformer().step, 60)
    rows, chooser = list(history_files.rows_as(Row, real.summary))[4:], random.Random(0)
    histories, kept = Histories(), []
    for number in range(_STEPS):
        row = msgspec.structs.replace(chooser.choice(rows), number=number, end_unix_ns=(number + 1) * 10**8)
        histories.add(row)
        kept += [row] * (number >= _STEPS - _ROWS)
    (folder / "rows").write_bytes(gzip.compress(msgspec.json.Encoder().encode_lines(kept), 1))
    line = real.trace_files()[0].read_bytes()
    ids = {each[11:43] for each in re.findall(rb'"traceId":"\w{32}', line)}
    for file in range(_TRACE_FILES):
        with open(folder / f"traces{file}", "wb") as out:
            while out.tell() + len(line) < _TRACE_FILE_BYTES:
                copy = line
                for each in ids:
                    copy = copy.replace(each, chooser.randbytes(16).hex().encode())
                out.write(copy)
    run = folder / "large"
    run.mkdir()
    for rank in range(_RANKS):
        summary = run / f"rank{rank}-host-{rank}.summary.json"
        process = msgspec.structs.replace(real.totals, rank=rank, world_size=_RANKS, pid=rank)
        process.steps["train"].steps = _STEPS
        summary.write_bytes(msgspec.json.encode(stored.as_stored(process)))
        history = msgspec.json.decode(msgspec.json.encode(list(histories.by_name.values())))
        for place, period in enumerate(history[0]["whole"]["periods"]):
            wait = int(period["steps"] * chooser.gauss(8e6 if place > 150 else 1e6, 2e5))
            period["phases_ns"]["data" if rank == 17 else "collective"] = wait
        history_files.periods_file(summary).write_bytes(msgspec.json.encode(history))
        history_files.rows_file(summary, 0).symlink_to(folder / "rows")
        for file in range(_TRACE_FILES):
            (run / f"rank{rank}-host-{rank}-{file:04}.jsonl").symlink_to(folder / f"traces{file}")
    return run


def _many_spans(folder):
    one = torch.ones(1)

    @otelprof.step("many")
    def step():
        for _ in range(20_000):
            one.add_(one)

    return _record(folder, step, 1, level="ops", max_spans=0).summary.parent


def _write(run):
    start, page = time.monotonic(), run / "report.html"
    subprocess.run([sys.executable, "-m", "otelprof", "report", run, "-o", page], check=True)
    return page, time.monotonic() - start


def run(effort):
    folder = Path(os.environ.get("REPORTS") or os.environ["OTELPROF_DIR"])
    large, spans = _large_run(folder), _many_spans(folder / "spans")
    written = [_write(large) for _ in range(3)]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, drawn = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True), []
        for file, _ in written:
            page.goto(file.as_uri())
            page.wait_for_selector(".uplot canvas")
            drawn.append(
                page.evaluate("new Promise(requestAnimationFrame).then(() => performance.now())") / 1000
            )
        page.goto(_write(spans)[0].as_uri())
        page.locator(".timeline canvas").scroll_into_view_if_needed()
        gaps = page.evaluate(_PAN)
    results = [
        ("size, MB", written[0][0].stat().st_size / 1e6, 10),
        ("time to write, s", statistics.median(seconds for _, seconds in written), 10),
        ("time to draw, s", statistics.median(drawn), 2),
        ("95th percentile of a frame while panning, ms", statistics.quantiles(gaps, n=20)[-1], 33),
    ]
    harness.show(
        "Report",
        ["", "measured", "target"],
        [(what, f"{value:.1f}", harness.against(value, target)) for what, value, target in results],
    )
