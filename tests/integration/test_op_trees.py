import random
import threading
import time

import pytest
import torch
from support.models import MODELS, Training, transformer
from torch.profiler import record_function
from torch.utils.data import DataLoader


def profiler_shape(profiler):
    """From the profiler's own tree: `events()` merges an op with an only child of the same name."""

    def shape(events):
        return [(event.name, shape(event.children)) for event in events]

    return shape(profiler.profiler.kineto_results.experimental_event_tree())


@pytest.mark.parametrize("make", MODELS)
def test_ops_equal_those_of_torch_profiler(make, record):
    theirs, ours = make(), make()
    theirs.run(2)
    with torch.profiler.profile() as profiler:
        theirs.step()
    with record(level="ops") as run:
        ours.run(3)
    assert len(list(run.steps[2].walk())) > 200
    assert run.steps[2].shape() == profiler_shape(profiler)


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("level", ["auto", "ops", "deep"])
@pytest.mark.slow
def test_results_and_generators_are_untouched(make, level, record):
    def outcome():
        random.seed(0)
        return [loss.item() for loss in make().run(5)], torch.rand(1).item(), random.random()

    without = outcome()
    with record(level=level):
        assert outcome() == without


def test_phases_hold_their_ops(record):
    training = Training()
    with record(level="ops") as run:
        for batch in DataLoader(torch.randn(12, 8), batch_size=4):
            training.step(batch)
    step = run.steps[1]
    assert [span.ancestors()[-2] for span in step.find("aten::stack")] == ["data"]
    assert {span.ancestors()[-2] for span in step.find("aten::linear")} == {"forward"}
    assert {span.ancestors()[-2] for span in step.find("AddmmBackward0")} == {"backward"}
    assert {span.ancestors()[-2] for span in step.find("aten::addcdiv_")} == {"optimizer"}
    assert {child.kind for child in step.children} == {"phase"}


def test_steps_tile_true_time_and_phases_add_up_to_them(record):
    training = Training()
    before = time.time_ns()
    with record(level="ops") as run:
        ends = [(training.step(), time.time_ns())[1] for _ in range(5)]
    assert [step.number for step in run.steps] == [0, 1, 2, 3, 4]
    for step, previous_end, end in zip(run.steps, [before, *ends], ends, strict=False):
        assert previous_end - 100_000 < step.end < end + 100_000
    for step, following in zip(run.steps, run.steps[1:], strict=False):
        assert abs(following.start - step.end) < 100_000
    assert sum(run.phases().values()) == sum(step.duration for step in run.steps)


@pytest.mark.usefixtures("no_garbage_collection")
def test_self_times_add_up_to_the_step(record):
    training = transformer()
    with record(level="ops") as run:
        for _ in range(3):
            with record_function("iteration"):
                training.step()
    for step in run.steps:
        assert sum(span["otelprof.self_time_ns"] for span in step.walk()) == step.duration


def test_level_steps_has_phases_and_user_ranges_but_no_ops(record):
    training = Training()
    with record(level="steps") as run:
        for _ in range(2):
            with record_function("augment"):
                batch = training.batch * 2
            training.step(batch)
    assert {span.kind for span in run.steps[1].walk()} == {"step", "phase", "annotation"}
    assert run.steps[1].find("augment")[0].parent.name == "train"
    assert run.summary["steps"]["train"]["ops"] == {}


def test_a_range_that_crosses_steps_appears_in_each(record):
    training = Training()
    with record(level="ops") as run, record_function("epoch"):
        training.run(3)
    for step in run.steps:
        (epoch,) = step.find("epoch")
        assert epoch["otelprof.unfinished"]
        assert step.start <= epoch.start <= epoch.end <= step.end
        assert all("epoch" in span.ancestors() for span in step.find("aten::linear"))


def test_ops_on_other_threads_have_their_own_thread_id(record):
    training = Training()
    with record(level="ops") as run:
        thread = threading.Thread(target=torch.eye, args=(3,))
        thread.start()
        thread.join()
        training.step()
    assert run.steps[0].find("aten::eye")[0]["thread.id"] == thread.native_id
    assert run.steps[0]["thread.id"] == threading.get_native_id()


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.slow
def test_folding_loses_no_span_and_changes_no_metric(record):
    def recorded(max_spans):
        training = transformer()
        with record(level="ops", max_spans=max_spans) as run:
            training.run(3)
        # Spans for idle stretches come and go between runs.
        spans = [span for span in run.steps[2].walk() if span.kind != "phase"]
        calls = sum(total["calls"] for total in run.summary["steps"]["train"]["ops"].values())
        return run.steps[2], spans, calls

    _, whole, whole_calls = recorded(0)
    for max_spans in (20, 100, 1000):
        step, spans, calls = recorded(max_spans)
        assert len(list(step.walk())) == max_spans
        folded = sum(span.get("otelprof.folded.spans", 0) for span in step.walk())
        assert len(spans) + folded == len(whole)
        assert calls == whole_calls
        assert {"forward", "backward", "optimizer"} <= {child.name for child in step.children}


def test_default_keeps_early_steps_and_counts_all(record):
    training = Training()
    with record(keep="auto", slow_factor=1e6) as run:
        training.run(40)
    kept = [(step.number, step["otelprof.step.keep_reason"]) for step in run.steps]
    assert kept == [(0, "early"), (1, "early"), (2, "early")]
    totals = run.summary["steps"]["train"]
    assert (totals["steps"], sum(totals["buckets"])) == (40, 39)


def test_a_rare_range_inside_a_backward_pass_is_seen_at_level_steps(record):
    def hook(gradient):
        with record_function("rare"):
            return gradient

    training = Training()
    with record(level="steps") as run:
        training.run(10)
        with training.model[0].weight.register_hook(hook):
            training.step()
    assert [step.number for step in run.steps if step.find("rare")] == [10]
