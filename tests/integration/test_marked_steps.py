import asyncio
import copy
import gc
import pickle
import threading
from fractions import Fraction

import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider, sampling
from support.models import Training

import otelprof

OPS = {"eye": lambda: torch.eye(2), "arange": lambda: torch.arange(2), "ones": lambda: torch.ones(2)}


def top_ops(step):
    return [name.removeprefix("aten::") for name, _ in step.shape()]


def test_a_step_under_a_sampled_span_is_always_its_child(record):
    tracer = TracerProvider().get_tracer("app")
    with record(keep="auto", slow_factor=1e6) as run:
        parents = []
        for _ in range(10):
            with (
                tracer.start_as_current_span("request") as span,
                otelprof.step("generate", {"model": "gpt2"}),
            ):
                parents.append(span.get_span_context())
    assert [
        (int(step.proto.trace_id.hex(), 16), int(step.proto.parent_span_id.hex(), 16)) for step in run.steps
    ] == [(parent.trace_id, parent.span_id) for parent in parents]
    assert {(step["otelprof.step.keep_reason"], step["model"]) for step in run.steps} == {("parent", "gpt2")}


def test_a_step_under_an_unsampled_span_gives_metrics_only(record):
    tracer = TracerProvider(sampler=sampling.ALWAYS_OFF).get_tracer("app")
    with record() as run, tracer.start_as_current_span("request"), otelprof.step("generate"):
        pass
    assert (run.steps, sum(run.summary["steps"]["generate"]["buckets"])) == ([], 1)


def test_marked_steps_win_over_automatic_ones(record):
    training = Training()
    with record(level="ops") as run:
        for _ in range(2):
            with otelprof.step("pair"):
                training.run(2)
            training.step()
    assert [(step.name, step.number, len(step.find("backward"))) for step in run.steps] == [
        ("pair", 0, 2),
        ("pair", 1, 2),
    ]


def test_threads_keep_their_own_ops(record):
    together, shared = threading.Barrier(len(OPS)), otelprof.step("request")

    def serve(op):
        with shared:
            for _ in range(20):
                together.wait()
                op()

    with record(level="ops") as run:
        threads = [threading.Thread(target=serve, args=(op,)) for op in OPS.values()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(top_ops(step) for step in run.steps) == sorted([name] * 20 for name in OPS)


def test_coroutines_keep_their_own_ops(record):
    @otelprof.step("request")
    async def serve(name):
        for _ in range(5):
            OPS[name]()
            await asyncio.sleep(0)
        return name

    async def unmarked():
        torch.zeros(1)

    async def main():
        return await asyncio.gather(*map(serve, OPS), unmarked())

    with record(level="ops") as run:
        assert asyncio.run(main()) == [*OPS, None]
    assert [top_ops(step) for step in run.steps] == [[name] * 5 for name in OPS]


def test_work_handed_to_a_thread_belongs_to_the_only_open_step(record):
    @otelprof.step("request")
    async def serve():
        await asyncio.to_thread(OPS["eye"])

    with record(level="ops") as run:
        asyncio.run(serve())
    assert top_ops(run.steps[0]) == ["eye"]


def test_a_generator_keeps_its_protocol_and_its_ops(record):
    @otelprof.step("stream")
    def stream():
        try:
            sent = yield OPS["eye"]().shape
        except KeyError:
            sent = yield "caught"
        return sent

    with record(level="ops") as run:
        generator = stream()
        assert next(generator) == (2, 2)
        OPS["ones"]()
        assert generator.throw(KeyError()) == "caught"
        with pytest.raises(StopIteration, match="answer"):
            generator.send("answer")
        abandoned = stream()
        next(abandoned)
        abandoned.close()
    assert [(top_ops(step), step.proto.status.code) for step in run.steps] == [(["eye"], 0)] * 2


def test_an_async_generator_keeps_its_protocol_and_its_ops(record):
    closed = []

    @otelprof.step("stream")
    async def stream():
        try:
            for number in range(3):
                await asyncio.sleep(0)
                OPS["eye"]()
                yield number
        finally:
            closed.append(True)

    async def main():
        whole = [(number, OPS["ones"]())[0] async for number in stream()]
        abandoned = stream()
        await anext(abandoned)
        await abandoned.aclose()
        return whole

    with record(level="ops") as run:
        assert asyncio.run(main()) == [0, 1, 2]
    assert ([top_ops(step) for step in run.steps], closed) == ([["eye"] * 3, ["eye"]], [True, True])


def test_a_failed_step_carries_its_exception(record):
    with record(keep="auto", slow_factor=1e6) as run:
        for number in range(6):
            with pytest.raises(ValueError if number == 5 else StopIteration), otelprof.step("work"):
                raise ValueError("bad batch") if number == 5 else StopIteration
    assert [step.proto.status.code for step in run.steps] == [0, 0, 0, 2]
    failed = run.steps[-1]
    assert (failed["error.type"], failed["otelprof.step.keep_reason"]) == ("ValueError", "error")
    (event,) = failed.proto.events
    assert (event.name, event.attributes[1].value.string_value) == ("exception", "bad batch")


def test_set_step_numbers_the_open_step_and_those_after(record):
    training = Training()
    with record() as run:
        training.step()
        otelprof.set_step(500)
        training.run(2)
        with otelprof.step("marked"):
            otelprof.set_step(7)
        with otelprof.step("marked"):
            pass
    assert [step.number for step in run.steps] == [0, 500, 501, 7, 8]


def test_count_is_bounded_and_never_raises(record):
    with record() as run:
        otelprof.count("tokens", torch.tensor(3))
        for amount in (-1, float("nan"), "3", torch.ones(2)):
            otelprof.count("tokens", amount)
        for unit in range(100):
            otelprof.count(str(unit))
    assert (run.summary["work"]["tokens"], run.summary["work"]["other"]) == (3, 85)
    assert run.dropped == {("counts", "invalid"): 4}


def test_step_names_past_the_limit_share_a_label_but_keep_their_spans(record):
    with record() as run:
        for number in range(100):
            with otelprof.step(f"request {number}"):
                pass
    assert len({step.name for step in run.steps}) == 100
    assert (len(run.summary["steps"]), run.summary["steps"]["other"]["steps"]) == (33, 68)
    assert sum(each["has_label"] for each in run.summary["steps"].values()) == 7


def test_a_step_that_outlives_its_session_does_not_end_one_of_the_next(record):
    old = otelprof.step("old")
    with record() as first:
        old.__enter__()
    with record(level="ops") as second, otelprof.step("new"):
        old.__exit__(None, None, None)
        OPS["eye"]()
    assert first.dropped == {("steps", "still_open"): 1}
    assert top_ops(second.steps[0]) == ["eye"]


def test_a_step_object_can_be_copied_and_pickled_while_it_is_open(record):
    marker = otelprof.step("kept", {"size": 1})
    with record() as run, marker:
        for twin in (copy.copy(marker), copy.deepcopy(marker), pickle.loads(pickle.dumps(marker))):
            with twin:
                pass
    assert [(step.name, step["size"]) for step in run.steps] == [("kept", 1)] * 4


def test_steps_that_overlap_on_one_thread_keep_none_alive(record):
    def stream():
        with otelprof.step("stream"):
            yield

    with record(keep="auto"):
        previous = stream()
        next(previous)
        for _ in range(500):
            current = stream()
            next(current)
            list(previous)
            previous = current
        assert sum(type(each).__name__ == "_OpenStep" for each in gc.get_objects()) == 1


class Hostile:
    def __repr__(self):
        raise ValueError

    __float__ = __iter__ = __index__ = __repr__


def test_no_value_makes_the_api_raise(record):
    values = [
        Hostile(),
        10**5000,
        Fraction(10**400),
        None,
        b"x",
        torch.ones(1, device="meta"),
        torch.tensor(1j),
    ]
    with record() as run:
        for value in values:
            with otelprof.step("odd", {"value": value, Hostile(): 1}), otelprof.step("odd", value):
                otelprof.count("tokens", value)
                otelprof.count(value, 1)
                otelprof.set_step(value)
        torch.vmap(lambda x: (otelprof.count("tokens", x), x)[1])(torch.ones(3))
        with otelprof.step("pairs", [("size", 1)]):
            pass
    assert (run.dropped["counts", "invalid"], run.dropped["step_numbers", "invalid"]) == (15, 7)
    assert run.steps[-1]["size"] == 1


def test_a_file_name_of_any_length_is_cut(record):
    with record(level="deep") as run:
        for _ in range(2):
            with otelprof.step():
                exec(compile("torch.ones(1)", "f" * 17_000, "exec"))
    assert [step.find("aten::ones")[0]["code.file.path"] for step in run.steps] == ["f" * 1024] * 2


def test_a_range_that_the_pattern_matches_is_a_step(record):
    with record(level="ops", step_range=r"^batch \d+") as run:
        for number in range(3):
            with torch.profiler.record_function(f"batch {number}"), torch.profiler.record_function("batch 9"):
                torch.ones(1).exp()
    assert [(step.name, len(step.find("aten::exp"))) for step in run.steps] == [("iteration", 1)] * 3
    with pytest.raises(otelprof.OptionError, match="regular expression"):
        otelprof.start(step_range="(")
