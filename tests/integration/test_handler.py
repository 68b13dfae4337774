"""torch.profiler's own results, and jobs that have no compiler."""

import time
from collections import Counter

import pytest
import torch
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry
from support.models import MODELS, Training
from support.spans import processes_in, steps_in
from torch.profiler import profile, schedule

import otelprof
from otelprof.ingest import results


def profiled(training, on_trace_ready, active=2, **options):
    cycle = schedule(wait=0, warmup=1, active=active, repeat=1)
    with profile(schedule=cycle, on_trace_ready=on_trace_ready, **options) as profiler:
        for _ in range(active + 1):
            training.step()
            profiler.step()
    return profiler


def exported(folder):
    otelprof.stop()
    return steps_in(folder)


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.slow
def test_handler_file_and_recorder_give_one_op_tree(make, tmp_path, record, imported):
    training = make()
    with record(level="ops") as native:
        training.run(3)
    before = time.time_ns()
    profiler = profiled(training, otelprof.trace_handler(dir=tmp_path / "handler", max_spans=0))
    handled = exported(tmp_path / "handler")
    profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    filed = imported.paths(tmp_path / "trace.json.gz").steps
    assert [step.number for step in handled] == [1, 2]
    assert before < handled[0].start < time.time_ns()
    assert handled[1].shape() == filed[1].shape() == native.steps[2].shape()
    assert [(s.start, s.end) for s in handled[1].walk()] == [(s.start, s.end) for s in filed[1].walk()]
    phases = [
        [child.name for child in step.children if child.children] for step in (handled[1], native.steps[2])
    ]
    assert phases[0] == phases[1] == ["optimizer", "forward", "backward", "optimizer"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_it_carries_all_that_the_profiler_recorded(tmp_path):
    training = Training(lambda: torch.nn.Sequential(torch.nn.Linear(8, 4), torch.jit.script(torch.nn.ReLU())))
    everything = dict.fromkeys(
        ["record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules"], True
    )
    config = torch._C._profiler._ExperimentalConfig(verbose=True, expose_kineto_event_metadata=True)
    handler = otelprof.trace_handler(dir=tmp_path, max_spans=0)
    with profile(on_trace_ready=handler, experimental_config=config, **everything) as profiler:
        with pytest.raises(RuntimeError):
            torch.empty(2**50)
        training.step()
    (step,) = exported(tmp_path)
    (addmm,), (relu,) = step.find("aten::addmm"), step.find("aten::relu")
    assert addmm["pytorch.input.shapes"] == ["[4]", "[4, 8]", "[8, 4]", "[]", "[]"]
    assert (addmm["pytorch.flops"], addmm["pytorch.scope"], addmm["pytorch.memory.allocated_bytes"]) == (
        256,
        "function",
        64,
    )
    assert (addmm["pytorch.module.class"], addmm["pytorch.module.path"]) == ("Linear", "Linear_0")
    assert (addmm["code.function.name"], addmm["code.file.path"].endswith("models.py")) == ("loss", True)
    assert "linear.py" in addmm["kineto.call_stack"]
    assert isinstance(addmm["kineto.ev_idx"], int)
    assert "ReLU" in relu["kineto.module_hierarchy"]
    assert (addmm.parent.parent.kind, addmm.parent.parent.name) == ("python", "<built-in function linear>")
    assert step["pytorch.memory.requested_bytes"] == 2**52
    theirs = Counter(
        each.name() for each in profiler.profiler.kineto_results.events() if each.name()[0] != "["
    )
    assert Counter(span.name for span in step.walk() if span.kind not in ("step", "phase")) == theirs


class Fake:
    """One of torch's activities and its event, as a GPU would have given them."""

    def __init__(self, **fields):
        self.fields = {
            "device_id": 1,
            "resource_id": 1,
            "cuda_elapsed_us": -1,
            **fields,
            "start_ns": fields["timestamp"],
        }


_NUMBERS = (
    "timestamp",
    "start_ns",
    "duration",
    "device_id",
    "resource_id",
    "correlation_id",
    "cuda_elapsed_us",
)
for _name in _NUMBERS:
    setattr(Fake, _name, lambda self, name=_name: self.fields.get(name, 0))
for _name in ["type", "name", "metadata_json"]:
    setattr(Fake, _name, lambda self, name=_name: self.fields.get(name, ""))


def test_fallback_times_and_range_counters(tmp_path, monkeypatch):
    fakes = [
        Fake(
            type="cpu_op",
            name="aten::linear",
            timestamp=1000,
            duration=900,
            correlation_id=1,
            cuda_elapsed_us=50,
        ),
        Fake(
            type="cpu_op",
            name="aten::addmm",
            timestamp=1100,
            duration=500,
            correlation_id=2,
            cuda_elapsed_us=45,
        ),
        Fake(
            type="cuda_profiler_range",
            name="gemm",
            timestamp=1200,
            device_id=0,
            metadata_json='"sm__inst.sum": 7',
        ),
    ]
    monkeypatch.setattr(results, "profile_of", lambda _: otelprof._native.Profile(fakes, fakes))
    with profile(on_trace_ready=otelprof.trace_handler(dir=tmp_path)):
        pass
    (step,) = exported(tmp_path)
    assert [step.find(op)[0]["pytorch.gpu.time_ns"] for op in ("aten::linear", "aten::addmm")] == [
        5000,
        45_000,
    ]
    assert step.find("gemm")[0]["kineto.sm_inst_sum"] == 7


def counts():
    registry = CollectorRegistry()
    registry.register(otelprof.collector())
    labels = {"rank": "0", "step_name": "train"}
    steps = registry.get_sample_value("otelprof_step_duration_seconds_count", labels)
    return steps, registry.get_sample_value(
        "otelprof_sampled_op_calls_total", {**labels, "op": "aten::addmm"}
    )


def test_steps_are_counted_and_hang_under_the_applications_span(tmp_path):
    with TracerProvider().get_tracer("test").start_as_current_span("epoch") as span:
        profiled(Training(), otelprof.trace_handler(dir=tmp_path), active=3)
    assert counts() == (3, 6)
    context = span.get_span_context()
    assert {
        (int.from_bytes(s.proto.trace_id, "big"), int.from_bytes(s.proto.parent_span_id, "big"))
        for s in exported(tmp_path)
    } == {(context.trace_id, context.span_id)}


def test_a_profile_may_be_larger_than_the_queue(tmp_path):
    with profile(
        schedule=schedule(wait=0, warmup=1, active=30, repeat=1),
        record_shapes=True,
        on_trace_ready=otelprof.trace_handler(dir=tmp_path),
    ) as profiler:
        for _ in range(31):
            for _ in range(600):
                with torch.profiler.record_function("x" * 1000):
                    pass
            profiler.step()
    otelprof.stop()
    spans = [span for step in steps_in(tmp_path) for span in step.walk()]
    assert (len(spans), processes_in(tmp_path)[0]["dropped"]) == (30 * 601, [])


def test_beside_the_recorder_it_counts_nothing_twice(tmp_path):
    with otelprof.profile(dir=tmp_path, level="ops"):
        profiled(Training(), otelprof.trace_handler(), active=4)
    totals = processes_in(tmp_path)[0]["steps"]["train"]
    assert (totals["steps"], totals["ops"]["aten::addmm"]["calls"]) == (5, 10)
    assert sum("kineto.external_id" in step.attributes for step in steps_in(tmp_path)) == 4


def test_a_job_that_only_has_the_handler_flushes_at_exit(job):
    job.python(
        """
        import otelprof
        with torch.profiler.profile(on_trace_ready=otelprof.trace_handler()):
            train(range(3))
        """,
        OTELPROF=None,
        CXX="nonesuch",
    )
    assert [(step.name, step.number, len(step.find("aten::addmm"))) for step in job.steps] == [
        ("train", n, 1) for n in range(3)
    ]


@pytest.fixture
def no_compiler(tmp_path):
    return {"CXX": "nonesuch", "OTELPROF_CACHE_DIR": tmp_path / "cache", "TMPDIR": tmp_path}


def test_with_no_compiler_there_are_steps_phases_and_a_window_of_ops(job, no_compiler):
    job.python("train(torch.utils.data.DataLoader(torch.ones(40, 4), 2, num_workers=1))", **no_compiler)
    assert sum("rare torch.profiler windows" in line for line in job.said) == 1
    totals = job.processes[0]["steps"]["train"]
    assert (totals["steps"], totals["sampled"]["ops"], totals["ops"]["aten::addmm"]["calls"]) == (20, 1, 1)
    assert all(totals["phases_ns"][phase] > 0 for phase in ("data", "forward", "backward", "optimizer"))
    assert [step.number for step in job.steps if step.find("aten::addmm")] == [2]


@pytest.mark.parametrize("second", ["Descent", "type('Other', (Descent,), {})"])
def test_a_window_covers_the_whole_of_a_step_with_two_optimizers(second, job, no_compiler):
    job.python(
        f"""
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        optimizers = Descent(model[0].parameters()), {second}(model[1].parameters())
        for _ in range(6):
            model(torch.ones(2, 4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        """,
        **no_compiler,
    )
    totals = job.processes[0]["steps"]["train"]
    assert (totals["steps"], totals["sampled"]["ops"]) == (6, 1)
    assert [totals["ops"][op]["calls"] for op in ("aten::addmm", "aten::sub_")] == [2, 4]


def test_a_window_gives_way_to_the_jobs_own_profiler_to_a_fork_and_to_time(job, no_compiler):
    job.python(
        """
        import concurrent.futures, otelprof.runtime.windows as windows
        windows._LONGEST_SECONDS = windows._LEAST_PAUSE_SECONDS = 0
        recording = torch.autograd._profiler_enabled

        def open_window():
            while not recording():
                train(range(1))

        open_window()
        while recording():
            time.sleep(0.01)
        windows._LONGEST_SECONDS = 100
        open_window()
        if (child := os.fork()) == 0:
            os._exit(recording())
        assert os.waitpid(child, 0)[1] == 0
        open_window()
        with torch.profiler.profile() as own:
            train(range(5))
        assert sum(event.name == "aten::addmm" for event in own.events()) == 5

        def profile_elsewhere():
            with torch.profiler.profile():
                torch.ones(1)

        open_window()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(profile_elsewhere).result()
        train(range(1))
        open_window()
        for _ in range(20_000):
            torch.ones(1)
        with torch.profiler.record_function("outlives the window"):
            train(range(1))
            own = torch.profiler.profile()
            own.start()
        own.stop()
        """,
        OTELPROF_BUDGET="100%",
        # Freed blocks are then unmapped, so that a write to one crashes.
        MALLOC_MMAP_THRESHOLD_=65536,
        **no_compiler,
    )
    assert job.processes[0]["finished"]
