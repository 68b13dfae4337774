"""An exception of the job's arrives where it would without otelprof."""

import ctypes
import json
import threading

import pytest
import torch
from support.jobs import ROOT

from otelprof.core import log, signals

# Together with the control, which shows that the job itself loses none.
DELIVERIES = [
    ("auto", "train", 2000),
    ("steps", "serve", 2000),
    ("ops", "update_by_hand", 2000),
    ("deep", "train", 2000),
    ("deep", "serve", 2000),
    (None, "train", 500),
]


@pytest.mark.parametrize(("level", "main_work", "count"), DELIVERIES)
@pytest.mark.long
def test_exceptions_signals_and_time_outs_at_random_moments(level, main_work, count, job):
    seed = DELIVERIES.index((level, main_work, count))
    variables = {"OTELPROF": "1" if level else None, "OTELPROF_LEVEL": level, "OTELPROF_STRICT": None}
    job.run("python", ROOT / "tests/support/interrupted.py", str(seed), str(count), main_work, **variables)
    assert json.loads(job.stdout) == []
    if level:
        steps = job.processes[0]["steps"]
        assert min(steps[name]["steps"] for name in ("train", "infer", "request")) > 100


def test_steps_go_on_after_an_optimizers_range_has_ended_on_another_thread(record):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with record() as run:
        for step in range(20):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if step == 5:
                # An exception on entering the range leaves it to the thread that frees the traceback.
                traceback = [torch.profiler.record_function("Optimizer.step#SGD.step").__enter__()]
                freeing = threading.Thread(target=traceback.clear)
                freeing.start()
                freeing.join()
    assert run.summary["steps"]["train"]["steps"] == 20


@pytest.mark.parametrize("level", ["steps", "deep"])
def test_a_model_can_be_called_as_near_the_recursion_limit_as_without(level, job):
    body = """
        import opentelemetry.trace, threading
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        def down(levels):
            return down(levels - 1) if levels else model(torch.ones(2))
        def serve():
            torch.set_grad_enabled(False)
            for levels in range(1000, 960, -1):
                try:
                    down(levels)
                    print(levels)
                except RecursionError:
                    pass
        for _ in range(2):
            worker = threading.Thread(target=serve)
            worker.start()
            worker.join()
        """
    without = job.python(body, OTELPROF=None).stdout
    assert job.python(body, OTELPROF_LEVEL=level).stdout == without != ""
    assert job.processes[0]["steps"]["infer"]["steps"] >= len(without.split())


def test_a_signal_for_a_child_that_is_being_forked_is_not_lost(job):
    job.python("""
        import signal, otelprof.runtime.session
        def signal_comes(*arguments):
            signal.raise_signal(signal.SIGUSR1)
            abandon(*arguments)
        live = otelprof.runtime.session.LiveSession
        abandon, live.abandon = live.abandon, signal_comes
        signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
        try:
            if (child := os.fork()) == 0:
                time.sleep(0.1)
                os._exit(0)
        except ZeroDivisionError:
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        """)


def _raise(error):
    raise error


@pytest.mark.parametrize(
    "fault",
    [
        lambda: None.missing,
        lambda: {}["key"],
        lambda: next(iter(())),
        lambda: bytearray(2**60),
        lambda: json.loads("{"),
        lambda: torch.ones(2) @ torch.ones(3),
        lambda: _raise(NotImplementedError),
    ],
)
def test_a_fault_of_ours_is_contained(fault, monkeypatch, capfd):
    monkeypatch.delenv("OTELPROF_STRICT")
    with log.contained("a part"):
        fault()
    assert "internal error; a part is off" in capfd.readouterr().err


@pytest.mark.parametrize("kind", [OSError, TimeoutError, ValueError, type("Own", (Exception,), {})])
def test_what_another_thread_sends_is_not_suppressed(kind):
    own = ctypes.c_ulong(threading.get_ident())
    with pytest.raises(kind), signals.suppress(Exception):
        threading.Event().wait(0 * ctypes.pythonapi.PyThreadState_SetAsyncExc(own, ctypes.py_object(kind)))
