"""What findings rest on, from real jobs. Each fault is far larger than anything that a busy machine adds."""

import functools
import json
import os
import signal
import sys
import threading
import time

import pytest
import torch
from click.testing import CliRunner
from support.jobs import eventually, scrape, targets, total
from support.models import Training
from torch.utils.data import DataLoader

import otelprof
from otelprof.analysis.summary import of_run as analysis
from otelprof.cli import main
from otelprof.ingest.stored import folders

pytestmark = pytest.mark.usefixtures("no_garbage_collection")


def invoke(*arguments):
    return CliRunner().invoke(main, ["summary", *arguments], catch_exceptions=False)


@pytest.fixture
def summary(tmp_path, exporter_on_a_thread):
    return lambda: analysis.analyse(folders.latest(tmp_path / "out"))


def explanation_of(summary, number):
    (incident,) = [each for each in summary().incidents if each.number == number]
    return incident


@pytest.mark.long
def test_short_pure_python_is_sampled_as_readily_as_ops(job):
    job.python(
        """
        def tokenize():
            end = time.perf_counter() + 0.002
            while time.perf_counter() < end:
                pass
        def batches():
            inside, began = 0, time.perf_counter()
            for _ in range(700):
                start = time.perf_counter()
                tokenize()
                inside += time.perf_counter() - start
                time.sleep(0.017)
                yield
            print(inside / (time.perf_counter() - began))
        train(batches())
        """,
        OTELPROF_SLOW_FACTOR=1e6,
    )
    (steps,) = job.summary["steps"]
    sampled = {each["name"]: each["ns_per_step"] / steps["mean_ns"] for each in steps["functions"]}
    # A sampler that needed the GIL would find next to none of it.
    assert sampled["train.py in tokenize"] == pytest.approx(float(job.stdout), rel=0.6)
    assert sum(sampled.values()) == pytest.approx(1, abs=0.05)


def test_a_hook_in_the_backward_pass_is_hot_code(summary):
    def check_gradient(gradient):
        time.sleep(0.05)

    training = Training()
    training.model[0].weight.register_hook(check_gradient)
    with otelprof.profile():
        training.run(12)
    (finding,) = [each for each in summary().findings if each.kind == "hot_code"]
    assert "in a hook of the backward pass, at test_evidence.py:" in finding.title
    assert finding.subject == "test_evidence.py in check_gradient"


@pytest.mark.slow
def test_the_start_of_a_slow_step_is_sampled_too(summary):
    def look_up():
        time.sleep(0.8)

    with otelprof.profile():
        for number in range(10):
            with otelprof.step("request"):
                number < 9 or look_up()
                time.sleep(0.3)
    assert explanation_of(summary, 9).explanation.endswith("in look_up")


@pytest.mark.slow
def test_a_thread_that_keeps_the_gil_is_named(summary, request):
    # The waiting thread wakes once an interval, and on a busy machine it then waits for a core instead.
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(0.1)

    def upload():
        sum(range(150_000_000))

    training, uploader = Training(), threading.Thread(target=upload, name="uploader")
    with otelprof.profile():
        training.run(20)
        time.sleep(0.05)
        uploader.start()
        training.run(2)
        uploader.join()
    incident = explanation_of(summary, 20)
    assert incident.cause == "gil"
    assert "which thread uploader held at test_evidence.py:" in incident.explanation


@pytest.mark.slow
def test_a_large_batch_has_its_shape_and_restarting_workers_their_remedy(summary):
    training = Training()
    training.model.register_forward_hook(lambda _, inputs, output: time.sleep(len(output) / 400))
    loader = DataLoader(torch.ones(8, 8), batch_size=4, num_workers=1, worker_init_fn=lambda _: time.sleep(1))
    with otelprof.profile():
        training.run(20)
        training.step(torch.ones(400, 8))
        for batch in loader:
            training.step(batch)
    assert explanation_of(summary, 20).explanation.endswith("its input was [400, 8], against a usual [4, 8]")
    assert "persistent_workers=True" in explanation_of(summary, 21).advice


def test_a_leak_is_logged_once_with_its_line_and_a_setting_is_reported(job):
    job.python("""
        torch.autograd.set_detect_anomaly(True)
        def batches(kept=[]):
            for _ in range(250):
                kept.append(torch.ones(2**18))
                yield time.sleep(0.03)
        train(batches())
        """)
    titles = {each["kind"]: each["title"] for each in job.summary["findings"]}
    assert titles["memory_growth"].endswith(" in batches are kept.")
    assert "anomaly detection is on" in titles["setting"]
    assert sum("Host memory grows" in line for line in job.said) == 1


def test_compiling_many_graphs_is_not_anomaly_detection(summary):
    with otelprof.profile():
        for _ in range(12):
            with torch.autograd.set_detect_anomaly(True, check_nan=False):
                Training().step()
    assert "setting" not in {each.kind for each in summary().findings}


def test_a_frozen_process_in_the_metrics_and_under_watch(job):
    process = job.start("python", job.script("train(until('end'))"))
    (address,) = eventually(lambda: targets(job.out))
    watch = job.start("otelprof", "summary", "--watch", OTELPROF=None)
    eventually(lambda: total(scrape(address), "otelprof_step_number") > 20)
    os.kill(process.pid, signal.SIGSTOP)
    time.sleep(1)
    os.kill(process.pid, signal.SIGCONT)
    eventually(lambda: total(scrape(address), "otelprof_slow_steps_total", cause="paused"))
    samples = scrape(address)
    assert total(samples, "otelprof_host_wait_seconds_total", reason="paused") > 0.8
    eventually(lambda: total(scrape(address), "otelprof_finding", kind="slow_steps") == 1)
    assert total(samples, "otelprof_sampled_function_seconds_total", function="train.py in until") > 0
    job.touch("end")
    job.finish(process)
    drawn = [line for line in job.finish(watch).stdout.splitlines() if line.startswith("Run ")]
    assert "still running" not in drawn[-1]


def test_an_exception_is_kept_though_its_teardown_blocks(job):
    job.python(
        """
        def batches():
            yield from range(20)
            try:
                time.sleep(0.2)
                raise ValueError("bad sample")
            finally:
                time.sleep(2)
                os.kill(os.getpid(), 9)
        train(batches())
        """,
        status=-9,
    )
    eventually(lambda: "It then died" in job.summary["verdict"])
    assert job.summary["verdict"].startswith("Step 20 failed: ValueError: bad sample, raised at train.py:")


@pytest.mark.slow
def test_any_step_can_be_told_of_and_old_rows_give_way(tmp_path, monkeypatch, exporter_on_a_thread):
    monkeypatch.setattr("otelprof.daemon.row_appender._ROWS_A_FILE", 100)
    monkeypatch.setattr("otelprof.daemon.files._SUMMARY_SECONDS", 0.02)
    with otelprof.profile():
        for number in range(1200):
            with otelprof.step():
                time.sleep({1190: 0.5}.get(number, 0.002))
    rows = list(folders.latest(tmp_path / "out").first.tables.steps())
    numbers = [row.number for row in rows if row.steps == 1]
    assert (numbers, sum(row.steps for row in rows)) == (list(range(numbers[0], 1200)), 1200)
    assert 0 < numbers[0] <= 808
    (slow,) = json.loads(invoke("--step", "1190", "--json").stdout)
    assert (slow["steps"], slow["outcome"]) == ([1190, 1190], "code")
    assert "so these figures are for steps 0 to 7" in invoke("--step", "1").stdout
    assert "has no step 5000" in invoke("--step", "5000").output
