"""torch's own ranges skip the dispatcher at level `steps`, and nobody but the clock can tell."""

import bdb
import contextlib
import functools
import gc
import linecache
import sys
from unittest import mock

import pytest
import torch
from support.models import Training
from torch._dynamo.utils import counters
from torch.profiler import record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Python 3.14 has no shortcut")

RANGES = [
    "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
    "Optimizer.zero_grad#AdamW.zero_grad",
    "Optimizer.step#AdamW.step",
]


def one_step(training):
    training.step(next(iter(DataLoader(torch.ones(4, 8), batch_size=4))))


def entered_through_torch(work):
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is record_function.__enter__.__code__:
            names.append(frame.f_locals["self"].name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.usefixtures("no_garbage_collection")
def test_the_trace_is_the_same_by_either_way(record):
    step = functools.partial(one_step, Training())
    with record(level="steps") as run:
        step()
        assert entered_through_torch(step) == []
        # A function mode.
        with torch.device("cpu"):
            assert entered_through_torch(step) == RANGES
    assert entered_through_torch(step) == RANGES
    _, short, usual = run.steps
    assert [name for name, _ in short.shape()] == RANGES

    # Not every span: whether a gap between ranges gets one depends on its length.
    def ranges(step):
        return [(span.ancestors(), list(span.attributes)) for name in RANGES for span in step.find(name)]

    assert ranges(short) == ranges(usual)
    assert [ancestors[0] for ancestors, _ in ranges(short)] == ["data", "optimizer", "optimizer"]


def test_exceptions_pass_through_and_close_the_range(record):
    training = Training()
    with record(level="steps") as run:
        assert list(DataLoader([])) == []
        with pytest.raises(ZeroDivisionError):
            training.optimizer.step(lambda: 1 / 0)
        training.step()
    (step,) = run.steps
    assert step.shape() == [(RANGES[at], []) for at in (0, 2, 1, 2)]


def test_steps_go_on_after_a_debugger_skips_an_exit(record):
    training, lines = Training(), []

    def quit_on_the_way_out(frame, event, _):
        if frame.f_code is not torch.optim.AdamW.step.__code__:
            return None
        # Python comes back to the line of a `with` just before it calls `__exit__`.
        lines.append(frame.f_lineno)
        if (
            event == "line"
            and "record_function" in linecache.getline(frame.f_code.co_filename, lines[-1])
            and lines.count(lines[-1]) == 2
        ):
            raise bdb.BdbQuit
        return quit_on_the_way_out

    with record(level="steps") as run:
        sys.settrace(quit_on_the_way_out)
        with pytest.raises(bdb.BdbQuit):
            training.step()
        gc.collect()
        training.run(3)
    assert len(run.steps) == 4


def test_a_users_range_is_torchs_own_whatever_its_name(record):
    class Subclass(record_function):
        pass

    with record(level="steps"):
        for made in (record_function(RANGES[2]), record_function(name="a", args="b"), Subclass("a")):
            with made as entered:
                assert (entered, entered.record is None) == (made, False)
        with pytest.raises(TypeError, match="missing 1 required positional argument: 'name'"):
            record_function()


def profilers(work):
    with torch.profiler.profile() as profiler:
        work()
    return [event.name for event in profiler.events() if event.name in RANGES]


def execution_trace(work):
    observer = torch.profiler.ExecutionTraceObserver().register_callback("trace.json")
    observer.start()
    work()
    observer.unregister_callback()
    with open("trace.json") as file:
        text = file.read()
    return [name for name in RANGES if name in text]


def mode(base):
    def listen(work):
        names = []

        def hear(self, function, types, args=(), kwargs=None):
            if "_record_function_enter" in str(function):
                names.append(args[0])
            return function(*args, **kwargs or {})

        method = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
        with type("Listener", (base,), {method: hear})():
            work()
        return names

    return listen


def cupti_monitor(work):
    in_2_13 = "torch.profiler._cupti_monitor._monitor_singleton"
    since = "torch.autograd.profiler._active_cupti_profiler_observer"
    with mock.patch(in_2_13 if torch.__version__ < "2.14" else since) as monitor:
        work()
    return [arguments[0] for method, arguments, _ in monitor.method_calls if method.startswith("push")]


WRAPPED = [(record_function, "__enter__"), (torch.ops.profiler, "_record_function_enter_new")]


@contextlib.contextmanager
def wrapped(owner, attribute):
    names, enter = [], getattr(owner, attribute)

    @functools.wraps(enter)
    def wrapper(first, *rest):
        names.append(getattr(first, "name", first))
        return enter(first, *rest)

    with mock.patch.object(owner, attribute, wrapper):
        yield names


def wrapper(seam, work):
    with wrapped(*seam) as names:
        work()
    return names


LISTENERS = {
    "torch.profiler": profilers,
    "execution trace": execution_trace,
    "dispatch mode": mode(TorchDispatchMode),
    "function mode": mode(torch.overrides.TorchFunctionMode),
    "CUPTI monitor": cupti_monitor,
    **{f"wrapper of {seam[1]}": functools.partial(wrapper, seam) for seam in WRAPPED},
}


@pytest.mark.parametrize("listen", LISTENERS.values(), ids=LISTENERS)
def test_any_other_listener_hears_every_range(listen, record, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = functools.partial(one_step, Training())
    with record(level="steps") as run:
        assert listen(step) == RANGES
        assert entered_through_torch(step) == []
    assert [[name for name, _ in each.shape()] for each in run.steps] == [RANGES] * 2


@pytest.mark.parametrize("seam", WRAPPED)
def test_a_wrapper_that_came_first_hears_every_range(seam, record):
    with wrapped(*seam) as names, record(level="steps"):
        one_step(Training())
    assert names == RANGES


def annotated(x):
    with record_function("annotated"):
        return x + 1


def test_torchscript_still_compiles_a_range(job):
    # In a new process, because TorchScript compiles the class only once.
    body = """
        @torch.jit.script
        def annotated(x):
            with torch.autograd.profiler.record_function("annotated"):
                return x + 1

        train(range(2))
        print(annotated(torch.ones(())).item())
        """
    assert job.python(body, OTELPROF_LEVEL="steps").stdout == "2.0\n"


@pytest.mark.parametrize("capture", [False, True])
def test_compiled_training_is_the_same(capture, record):
    def outcome():
        torch._dynamo.reset()
        counters.clear()
        training = Training()
        step = torch.compile(lambda: training.step(annotated(training.batch)), backend="eager")
        with torch._dynamo.config.patch(capture_profiler_record_function=capture):
            losses = [step().item() for _ in range(3)]
        return losses, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    without = outcome()
    with record(level="steps") as run:
        assert outcome() == without
    assert len(run.steps) == 3
