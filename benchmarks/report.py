"""The report of a million steps on 64 ranks: its size and times, and panning 20,000 spans.

The run is made from a real one of a few steps, whose rows and traces are repeated. It needs `chromium`.
"""

import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import otelprof
from benchmarks import harness, long_run

_STEPS, _RANKS = 1_000_000, 64
# What a process keeps at most: eight files of traces.
_TRACE_FILES, _TRACE_FILE_BYTES = 8, 25 * 2**20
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


def _large_run(folder):
    """All ranks share one set of traces, through links."""
    (run, real), chooser = long_run.make(folder, _STEPS, _RANKS), random.Random(0)
    line = real.tables.trace_files()[0].read_bytes()
    ids = {each[11:43] for each in re.findall(rb'"traceId":"\w{32}', line)}
    for file in range(_TRACE_FILES):
        with open(folder / f"traces{file}", "wb") as out:
            while out.tell() + len(line) < _TRACE_FILE_BYTES:
                copy = line
                for each in ids:
                    copy = copy.replace(each, chooser.randbytes(16).hex().encode())
                out.write(copy)
    for rank in range(_RANKS):
        for file in range(_TRACE_FILES):
            (run / f"rank{rank}-host-{rank}-{file:04}.jsonl").symlink_to(folder / f"traces{file}")
    return run


def _many_spans(folder):
    one = torch.ones(1)

    @otelprof.step("many")
    def step():
        for _ in range(20_000):
            one.add_(one)

    return long_run.record(folder, step, 1, level="ops", max_spans=0).tables.trace_files()[0].parent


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
