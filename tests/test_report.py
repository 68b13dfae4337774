"""`otelprof report`, in a real browser with its network off."""

import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright
from support.jobs import program

import otelprof
from otelprof.cli import main

pytestmark = pytest.mark.slow

DATA = Path(__file__).parent / "data/format-1"
HOSTILE = "</script><img src=x onerror=alert(1)><!--"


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
    expect(page.locator("#steps [role=status]")).to_have_text("Showing steps 0 to 99")

    finding.get_by_role("button", name="Open the timeline").press("Enter")
    expect(page.locator("#timeline h3")).to_contain_text(f"{HOSTILE} step 50")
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
    expect(page.locator("#python .empty")).to_contain_text("No stack was sampled")
    page.get_by_label("Search the spans").fill("gemm")
    page.get_by_label("Search the spans").press("Enter")
    expect(page.locator(".details")).to_contain_text("pytorch.gpu.stream7")


def test_a_trace_that_went_to_a_collector_has_its_id(opened, record, http_receiver):
    with record() as run, pytest.raises(ValueError, match="odd"), otelprof.step("request"):
        raise ValueError("odd")
    page = opened(run.folder)
    page.get_by_role("button", name="Show the trace id").click()
    expect(page.locator("#timeline code")).to_have_text(http_receiver.steps[0].proto.trace_id.hex())
    expect(page.locator("#timeline .empty")).to_contain_text("went to a collector")
