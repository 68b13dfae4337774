"""What otelprof costs is counted, and what is optional gives way to the budget."""

import threading
import time

import pytest
import torch
from support.jobs import eventually
from support.models import Training
from torch import nn

import otelprof
from otelprof import _native


def metric(name, **labels):
    samples = (sample for family in otelprof.collector().collect() for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@pytest.fixture
def walks(record, monkeypatch):
    """Gains an item each time that otelprof walks over the model's tensors."""
    walked, guard = [], torch._C.DisableTorchFunction

    class Counted:
        def __enter__(self):
            walked.append(None)

        def __exit__(self, *error):
            pass

    def measure_footprint_with(tensor_class, strided, without_overrides, real=_native.measure_footprint_with):
        assert without_overrides is guard
        real(tensor_class, strided, Counted)

    monkeypatch.setattr(_native, "measure_footprint_with", measure_footprint_with)
    return walked


@pytest.mark.parametrize("many", ["backward passes", "optimizers", "models with their own optimizers"])
def test_walks_over_the_model_do_not_grow_with_passes_or_optimizers(many, record, walks):
    def walks_in_three_steps(count):
        heads = [nn.Linear(2, 1) for _ in range(count)]
        walks.clear()
        with record(level="deep", max_spans=10) as run:
            groups = [heads] if many == "backward passes" else [[head] for head in heads]
            optimizers = [torch.optim.SGD(nn.ModuleList(own).parameters(), momentum=0.9) for own in groups]
            for _ in range(3):
                for at, head in enumerate(heads):
                    head(torch.ones(2)).backward()
                    if many == "models with their own optimizers":
                        optimizers[at].step()
                for optimizer in optimizers if many != "models with their own optimizers" else ():
                    optimizer.step()
        assert run.steps[-1]["pytorch.memory.optimizer_state_bytes"] == count * 3 * 4
        return len(walks)

    assert 0 < walks_in_three_steps(100) == walks_in_three_steps(10)


def roll_out(training, calls):
    with torch.no_grad():
        for _ in range(calls):
            training.model(training.batch)


def until_steps_are_lean(training):
    """With no budget, they are as soon as a few have been counted."""
    while metric("otelprof_step_duration_seconds_count", step_name="train") < 20:
        training.step()
        roll_out(training, 50)
    training.step()


@pytest.mark.usefixtures("no_garbage_collection")
def test_a_lean_step_reads_few_shapes_and_still_counts_and_times_each_call(record):
    training = Training()
    with record(budget=1e-9) as run:
        until_steps_are_lean(training)
        # The next step is planned by this number, and is not one of the few that are never lean.
        otelprof.set_step(1000)
        training.step()
        began = time.monotonic_ns()
        roll_out(training, 49)
        with torch.no_grad(), training.model[0].register_forward_hook(lambda *_: time.sleep(0.2)):
            training.model(torch.ones(1000, 8))
        rolled_out = time.monotonic_ns() - began
        training.step()
    query = """
        SELECT input_elements, phases.time_ns FROM steps JOIN phases USING (name, number)
        WHERE number = 1001 AND phase = 'no_grad'"""
    ((elements, without_gradients),) = otelprof.load(run.folder).sql(query).fetchall()
    assert elements == 51 * training.batch.numel()
    assert 200e6 < without_gradients <= rolled_out
    assert run.steps[-1]["otelprof.step.cause"] != "unknown"


def test_time_in_calls_that_are_only_counted_is_the_models(record):
    training = Training()
    with record(budget=1e-9, keep="auto") as run:
        until_steps_are_lean(training)
        with training.model[0].register_forward_pre_hook(lambda *_: time.sleep(0.001)):
            for _ in range(20):
                roll_out(training, 50)
                training.step()
    query = "SELECT sum(time_ns) FILTER (function LIKE '%lambda%') FROM samples"
    assert otelprof.load(run.folder).sql(query).fetchall()[0][0] > 0.5e9
    assert not any(
        "outside the model" in each["title"] for each in otelprof.load(run.folder).summary["findings"]
    )


def test_a_server_beside_a_lean_agent_keeps_each_of_its_steps(record):
    training, served = Training(), Training()
    with record(budget=1e-9) as run:
        until_steps_are_lean(training)
        roll_out(training, 50)
        server = threading.Thread(target=roll_out, args=(served, 30))
        server.start()
        server.join()
    assert run.summary["steps"]["infer"]["steps"] == 30


@pytest.mark.parametrize("work", ["model calls", "hooks", "marked steps"])
def test_each_wrapper_adds_to_the_stated_cost(work, record):
    training, scaler = Training(), torch.amp.GradScaler("cpu", enabled=False)

    def mark():
        with otelprof.step("other"):
            pass

    action = {
        "model calls": lambda: roll_out(training, 1),
        "hooks": lambda: scaler.update(),
        "marked steps": mark,
    }[work]
    with record(level="steps", keep="auto"):
        training.run(2)
        before, began = metric("otelprof_overhead_seconds_total"), time.thread_time()
        for _ in range(5000):
            action()
        spent = time.thread_time() - began
        # No wrapper takes under 20 ns, and the count is at most doubled.
        assert 5000 * 20e-9 < metric("otelprof_overhead_seconds_total") - before < 2.5 * spent


def test_an_exporter_on_a_thread_counts_its_own_time_and_not_the_jobs(record):
    with record(level="steps", keep="auto"):
        Training().run(3)
        until = time.thread_time() + 1
        while time.thread_time() < until:
            pass
        own = eventually(lambda: metric("otelprof_own_cpu_seconds_total", part="exporter"))
        assert own < time.process_time() - time.thread_time()


def test_the_summary_gives_the_time_of_otelprofs_threads_and_exporter_beside_its_cost(job):
    job.python("train(time.sleep(0.01) for _ in range(30))")
    summary = job.summary
    assert 0 < summary["own_cpu_ns"]["threads"] < summary["own_cpu_ns"]["exporter"]
    printed = " ".join(job.run("otelprof", "summary", "--all").stdout.split())
    assert f"otelprof cost about {summary['overhead_share']:.2%} of the job's time. Beside the job" in printed
