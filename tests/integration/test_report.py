"""`otelprof report`, in a real browser with its network off."""

import gzip
import itertools
import json
import re
import statistics
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright
from support.jobs import ROOT, eventually, program
from support.made_up import MS, line, made_up, of_rows, step

import otelprof
from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import cached
from otelprof.cli import main
from otelprof.ingest.stored import summaries, table_files
from otelprof.tables import SUMMARY_SUFFIX, encoding
from otelprof.tables.collectives import Sums
from otelprof.tables.memory import Holder, Peak, Point
from otelprof.tables.rows import Line, total, without_pauses
from otelprof.tables.site import NO_SITE, Site

pytestmark = pytest.mark.slow

DATA = Path(__file__).parents[1] / "data/format-1"
CORPUS = Path(__file__).parents[1] / "corpus/runs"
SHARED = ROOT.parent / "shared"
PUBLIC = [
    *sorted(SHARED.glob("traces/*.json.gz")),
    *sorted(SHARED.glob("evidence/hang-*")),
    *SHARED.glob("evidence/uneven-stages"),
    *SHARED.glob("evidence/snapshots/training.pickle"),
]
HOSTILE = "</script><img src=x onerror=alert(1)><!--"


def wait_for_redraw(page):
    """One frame notices a new width and the next replaces the charts, which detaches their elements."""
    page.evaluate("async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame) }")


@pytest.fixture
def opened(tmp_path):
    """It fails a test whose page logs an error, shows a dialog or asks for anything."""
    events, file = [], tmp_path / "report.html"

    def open_report(*arguments):
        result = CliRunner().invoke(
            main, ["report", *map(str, arguments), "-o", str(file)], catch_exceptions=False
        )
        assert str(file) in result.stdout
        page.goto(file.as_uri())
        wait_for_redraw(page)
        return page

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
        for kind in ("pageerror", "console", "dialog", "request"):
            page.on(kind, lambda event: events.append(event))
        yield open_report
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [each for each in events if getattr(each, "url", None) != file.as_uri()] == []


def test_from_a_finding_to_the_line_of_an_op_by_keyboard(opened, record):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8))
    with record(level="deep") as run:
        for number in range(100):
            with otelprof.step(HOSTILE), otelprof.phase(HOSTILE[:12]):
                time.sleep(2 if number == 50 else 0.001)
                model(torch.ones(3, 4))
    page = opened(run.folder)
    finding = page.locator(".card", has_text=f"{HOSTILE} step 50 was slow")
    finding.get_by_role("button", name="Show step").press("Enter")
    expect(page.locator("#steps [role=status]")).not_to_have_text("Showing steps 0 to 99")
    expect(page.locator(".flame")).to_contain_text("test_report.py:")
    page.locator(".charts").press("0")
    expect(page.locator("#steps [role=status]")).to_have_text("Showing steps 0 to 99, with step 50 marked")
    page.keyboard.press(".")
    expect(page.locator(".readout")).to_contain_text("step 50: 2")

    finding.get_by_role("button", name="Open the timeline").press("Enter")
    expect(page.locator("#timeline h3")).to_contain_text(f"{HOSTILE} step 50")
    page.get_by_label("Search the spans").fill("test_report.py:")
    expect(page.locator("#traces [role=status]")).to_have_text(re.compile(r"^[1-9].* found in [1-9]"))
    page.get_by_label("Search the spans").fill("aten::linear")
    page.get_by_label("Search the spans").press("Enter")
    for text in ("aten::linear", "[3, 4], [8, 4], [8]", "Module0", "test_report.py:"):
        expect(page.locator(".details")).to_contain_text(text)
    page.get_by_label("Timeline of the step").press("ArrowUp")
    expect(page.locator(".details h4")).to_have_text("0 module")
    assert page.locator("img").count() == 0


def test_a_drag_zooms_a_click_opens_a_step_and_tables_sort(opened):
    page = opened(DATA / "two-ranks", "--base", DATA / "gpu")
    expect(page.locator("#comparison")).to_contain_text("Steps are slower")
    plot = page.locator(".u-over").first
    width = plot.bounding_box()["width"]
    plot.click(position={"x": width / 58, "y": 5})
    expect(page.locator("#timeline h3")).to_contain_text("train step 1 on rank")
    plot.drag_to(
        plot, source_position={"x": width * 10 / 29, "y": 50}, target_position={"x": width * 15 / 29, "y": 50}
    )
    expect(page.locator("#steps [role=status]")).to_have_text("Showing steps 11 to 15")

    before = page.get_by_label("Process").input_value()
    page.get_by_label("Heat map").press("ArrowDown" if before == "rank 0" else "ArrowUp")
    expect(page.get_by_label("Process")).not_to_have_value(before)

    ops = page.get_by_role("group", name="Ops", exact=True)
    ops.get_by_role("button", name="Calls").click()
    calls = [float(each) for each in ops.locator("td:nth-child(2)").all_inner_texts()]
    assert calls == sorted(calls, reverse=True)
    page.get_by_role("button", name="Light or dark").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_a_gpu_run_has_its_kernels_and_says_what_it_lacks(opened):
    page = opened(DATA / "gpu")
    expect(page.get_by_role("group", name="Kernels", exact=True)).to_contain_text("gemm")
    expect(page.locator("#python")).to_have_count(0)
    expect(page.locator("#left-out")).to_contain_text("stored with only their time")
    page.get_by_label("Search the spans").fill("gemm")
    page.get_by_label("Search the spans").press("Enter")
    expect(page.locator(".details")).to_contain_text("pytorch.gpu.stream7")
    expect(page.locator("#ops")).not_to_contain_text("No kernel was recorded")
    launcher = page.locator("dt:text('Launched by') + dd").inner_text()
    page.get_by_label("Timeline of the step").press("ArrowUp")
    expect(page.locator(".details h4")).to_contain_text(launcher)
    page.locator("dt:text('Launches') + dd button").first.click()
    expect(page.locator(".details h4")).to_have_text("gemm kernel")


def test_a_trace_that_went_to_a_collector_has_its_id(opened, record, http_receiver):
    with record() as run, pytest.raises(ValueError, match="odd"), otelprof.step("request"):
        raise ValueError("odd")
    page = opened(run.folder)
    page.get_by_role("button", name="Show the trace id").click()
    expect(page.locator("#timeline code")).to_have_text(http_receiver.steps[0].proto.trace_id.hex())
    expect(page.locator("#timeline .empty")).to_contain_text("went to a collector")


def store(process, folder, stem):
    folder.mkdir(exist_ok=True)
    (summary := folder / f"{stem}{SUMMARY_SUFFIX}").write_bytes(summaries.encoded(process))
    for file, rows in (
        (table_files.path_of(summary, "rows", 0), process.tables.all_recent()),
        (table_files.path_of(summary, "rollup"), list(process.tables.all_ranges().values())),
    ):
        file.write_bytes(gzip.compress(encoding.ENCODER.encode_lines(rows)))


def data_of(page):
    return page.evaluate("JSON.parse(document.getElementById('data').textContent)")


def follow_every_button(page):
    """Each must bring what its finding names into view, marked. Gives the labels by kind of finding."""
    findings, followed = data_of(page)["summary"]["findings"], {}
    for at, finding in enumerate(findings):
        for button in page.locator("#findings .card").nth(at).get_by_role("button").all():
            followed.setdefault(finding["kind"], []).append(label := button.inner_text())
            button.click()
            if "timeline" in label or "gap" in label:
                place = finding["site"] and "{file}:{line}".format(**finding["site"])
                shown = page.locator(".details")
                if label == "Show it in a timeline":
                    assert any(name in shown.inner_text() for name in (finding["blamed"], place) if name)
                expect(shown).to_contain_text("gap" if "gap" in label else "Time")
            elif "trace id" in label:
                expect(shown := page.locator("#timeline code")).to_have_text(finding["trace_id"])
            elif label == "Show the ranks":
                expect(page.locator("#ranks [role=status]")).to_contain_text(f"rank {finding['ranks'][0]}")
                shown = page.get_by_label("Heat map")
            elif re.match(r"Show (the )?steps?\b", label):
                first, last = finding["steps"] or (0, 0)
                marked = f"steps {first:,} to {last:,}" if last > first else f"step {first:,}"
                expect(page.locator("#steps [role=status]")).to_contain_text(
                    f"{marked} marked" if finding["steps"] else "Showing"
                )
                expect(shown := page.locator(".charts")).to_be_focused()
            else:
                shown = page.locator(".marked:focus")
            expect(shown).to_be_in_viewport()
    return followed


@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.name)
def test_every_finding_of_a_public_file_leads_to_its_evidence(path, opened):
    page = opened(path)
    followed = follow_every_button(page)
    kinds = {each.replace(" ", "_").lower() for each in page.locator("#findings .tag").all_inner_texts()}
    assert kinds - {"setting"} == followed.keys()


@pytest.mark.long
def test_a_live_jobs_findings_and_the_address(opened, job):
    job.python(
        """
        from benchmarks.catalogue import wasteful
        step, kept = wasteful.select_in_a_loop(False), []
        compiled = torch.compile(lambda x: x.item() + x, backend="eager")
        compiled(torch.ones(()))

        def check():
            time.sleep(0.02)

        for number in range(120):
            step(), check(), kept.append(torch.ones(1 << 19)), time.sleep(0.06 * (number >= 80))
        os.kill(os.getpid(), 9)
        """,
        status=-9,
        PYTHONPATH=ROOT,
    )
    eventually(lambda: job.summary["findings"][0]["kind"] == "died")
    page = opened(job.out)
    assert follow_every_button(page).keys() >= {"died", "waste", "compile", "memory_growth"}
    expect(page.get_by_role("group", name="Holders at the peak")).to_contain_text("wasteful.py:")
    page.get_by_role("button", name="Show step 120").click()
    expect(page.locator(".readout")).to_contain_text("SIGKILL")
    status = page.locator("#steps [role=status]")
    expect(status).to_contain_text("to 120, with step 120 marked")
    page.get_by_role("button", name="Show it in a timeline").first.click()
    details = page.locator(".details").inner_text()
    page.reload()
    expect(page.locator(".details")).to_have_text(details, use_inner_text=True)
    page.go_back()
    expect(status).to_contain_text("to 120, with step 120 marked")
    expect(page.locator(".charts")).to_be_in_viewport()
    page.set_viewport_size({"width": 800, "height": 720})
    wait_for_redraw(page)
    page.locator(".charts").press(".")
    assert page.locator(".u-legend").first.evaluate(
        "each => each.scrollWidth <= each.parentElement.clientWidth"
    )


def test_200_ranks_a_restart_and_each_other_kind(opened, tmp_path):
    folder = tmp_path / "run"
    kinds = [
        "regression",
        "drift",
        "periodic",
        "slow_steps",
        "host",
        "late_rank",
        "imbalance",
        "gpu_throttled",
    ]
    candidates = [
        Candidate(
            kind=kind,
            title=kind,
            advice="",
            steps=None if kind == "gpu_throttled" else (10 * at, 10 * at + 5),
        )
        for at, kind in enumerate(kinds)
    ]
    for attempt, rank in itertools.product((0, 1), range(200)):
        process = made_up({"forward": 100}, rank=rank, world_size=200, attempt=attempt, pid=attempt)
        process.run_ns = {
            "start_up": 9000 * MS,
            "steps": 10_000 * MS,
            "between_steps": 0,
            "after_last_step": 5000 * MS,
        }
        process.last_step_unix_ns += attempt * 30_000 * MS
        if (attempt, rank) == (0, 137):
            process.cache = cached.as_cache({"change": candidates})
        store(process, folder, f"rank{rank}-{attempt}")
    followed = follow_every_button(opened(folder))
    assert followed.keys() == {*kinds, "restarts"} - {"gpu_throttled"}


def test_a_peak_and_a_slow_network_lead_to_their_rows(opened, tmp_path):
    folder = tmp_path / "run"
    holder = Holder("unknown", 2**30, Site("/job/train.py", 7, "main"))
    curve = [Point(0, [0, 0, 0, 0, 0, 2**30], 0)]
    peak = Peak(device="cpu", bytes=2**30, holders=[holder], step=2, step_ns=MS, curve=curve)
    for rank in range(2):
        times_ms = (5 + 70 * (number >= 50) for number in range(100))
        rows = [
            step(
                number,
                {"forward": 60, "collective": ms},
                collectives=[Sums("0", "all_reduce", 2, 1, 2**20, ms * MS, [ms * MS])],
            )
            for number, ms in enumerate(times_ms)
        ]
        store(of_rows(rows, rank=rank, world_size=2, peaks=[peak]), folder, f"rank{rank}")
    followed = follow_every_button(opened(folder))
    assert followed["memory_peak"] == ["Show the peak"]
    assert "Show the collectives" in followed["slow_network"]


def test_a_mismatch_leads_to_who_called_what(opened, tmp_path):
    (folder := tmp_path / "dumps").mkdir()
    for rank, kind in enumerate(["all_reduce", "broadcast", "all_reduce"]):
        entry = {
            "process_group": ["0", "default_pg"],
            "collective_seq_id": 1,
            "profiling_name": f"nccl:{kind}",
            "state": "scheduled",
        }
        dump = {"pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": [entry]}
        (folder / f"trace_{rank}.json").write_text(json.dumps(dump))
    page = opened(folder)
    assert follow_every_button(page) == {"mismatch": ["Show who called what"]}
    expect(page.locator(".marked")).to_contain_text("broadcast")


def test_ranks_side_by_side_and_the_heat_map_by_keyboard(opened):
    page = opened(DATA / "two-ranks")
    page.get_by_role("button", name="train 1", exact=True).first.click()
    page.get_by_role("button", name="Show 2 ranks side by side").click()
    expect(page.get_by_role("button", name=re.compile("Show only rank"))).to_be_visible()
    for key in ("ArrowDown", "g"):
        page.get_by_label("Timeline of the step").press(key)
    expect(page.locator(".details h4")).to_have_text(re.compile(r"rank 0: the step's thread \d+ gap"))
    page.get_by_label("Heat map").press("ArrowRight")
    expect(page.locator("#ranks [role=status]")).to_contain_text("near step 1")
    plot = page.locator(".u-over").first
    plot.dblclick(position={"x": plot.bounding_box()["width"] / 58, "y": 5})
    plot.click(position={"x": plot.bounding_box()["width"] / 58, "y": 5}, button="right")
    page.wait_for_timeout(500)
    expect(plot).to_be_in_viewport()


@pytest.mark.parametrize(
    ("verdict", "ms", "steps"),
    [("slower", 150, 50), ("faster", 50, 50), ("same", 100, 50), ("unclear", 100, 1)],
)
def test_each_verdict_of_a_comparison(verdict, ms, steps, opened, tmp_path):
    for name, length in (("base", 100), ("new", ms)):
        store(made_up({"forward": length}, steps=steps), tmp_path / name, "rank0")
    page = opened(tmp_path / "new", "--base", tmp_path / "base")
    expect(page.locator("#comparison .tag")).to_have_text(verdict)


def flame_times(page):
    """By path, the milliseconds a step in each frame of the steps, from the widths that are drawn."""
    frames = page.locator(".flame").evaluate(
        """(flame) => {
          const walk = (box, above) => {
            const [bar, row] = box.children, path = [...above, bar.textContent];
            const own = [path.slice(1), box.getBoundingClientRect().width / flame.clientWidth];
            return [own, ...[...row.children].flatMap((child) => walk(child, path))];
          };
          return walk(flame.firstChild, []);
        }"""
    )
    label = page.locator(".flame button").first.get_attribute("title")
    step_ms = float(re.search(r"([\d.]+) ms a step", label)[1])
    return {tuple(path): share * step_ms for path, share in frames}


@pytest.mark.parametrize("name", ["hot-code", "input-bound", "transformers-trainer"])
def test_the_flame_graph_agrees_with_the_summary_and_the_chart(name, opened):
    page = opened(CORPUS / name)
    data, times = data_of(page), flame_times(page)
    steps, (series,) = data["summary"]["steps"][0], data["series"]["train"]
    # The summary is of usual steps, and the graph is of all.
    assert not steps["slow"]
    # A label has three digits, and frames under 0.2 % are not drawn.
    slack = times[()] / 100
    phases = {phase: time / MS for phase, time in without_pauses(steps["phase_ns_per_step"]).items()}
    functions = {each["name"]: each["ns_per_step"] / MS for each in steps["functions"] if not each["thread"]}
    assert max(functions.values()) > 10 * slack
    for depth, expected in ((1, phases), (2, functions)):
        drawn = total({path[-1]: time} for path, time in times.items() if len(path) == depth)
        for frame in drawn.keys() | expected.keys():
            assert drawn.get(frame, 0) == pytest.approx(expected.get(frame, 0), abs=slack), frame

    for _ in range(5):
        page.get_by_role("button", name="Zoom in").first.click()
        shown = page.locator(".flame button").first.inner_text()
        expect(page.locator("#steps [role=status]")).to_have_text(f"Showing {shown}")
        numbers = [int(number) for number in re.findall(r"\d+", shown)]
        points = zip(series["numbers"], series["time"], strict=False)
        charted_us = [time for number, time in points if numbers[0] <= number <= numbers[-1]]
        if len(charted_us) > 1:
            assert flame_times(page)[()] == pytest.approx(statistics.mean(charted_us) / 1000, rel=0.01)


def test_the_flame_graph_keeps_odd_sites_and_other_threads_apart(opened, tmp_path):
    sites = [Site(f"/private/{folder}/a in b:1.py", 7, "load") for folder in ("text", "images")]
    lines = [
        *(line(site, 90) for site in sites),
        Line(Site("/private/log.py", 3, "write"), NO_SITE, "writer", "", False, 30 * MS),
    ]
    process = made_up({"other": 60, "forward": 40, "eval": 500}, of_each_step={"lines": lines})
    store(process, tmp_path / "run", "rank0")
    page = opened(tmp_path / "run")
    expected = {(): 100, ("other",): 60, ("forward",): 40}
    for file in ("text/a in b:1.py", "images/a in b:1.py"):
        expected["other", f"{file} in load"] = 30
        expected["other", f"{file} in load", f"{file}:7 in load"] = 30
    assert flame_times(page) == pytest.approx(expected, abs=0.1)
    page.get_by_role("button", name="thread writer, holding the GIL: 3 s, 30%").click()
    expect(page.locator(".flame")).to_contain_text("log.py:3 in write")
    assert "private" not in json.dumps(data_of(page))
