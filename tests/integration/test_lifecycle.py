import ctypes
import errno
import fcntl
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import types
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.jobs import eventually, free_port, targets
from support.models import Training
from support.spans import steps_in

import otelprof
import otelprof.runtime.lifecycle
from otelprof.core import log
from otelprof.runtime import probe


def process_state():
    return {
        "threads": [thread for thread in threading.enumerate() if "otelprof" in thread.name],
        "native threads": subprocess.getoutput(f"grep -s otelprof /proc/{os.getpid()}/task/*/comm"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "collection callbacks": list(gc.callbacks),
        "optimizer hooks": dict(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        "patched": (
            torch.autograd._engine_run_backward,
            torch.nn.Module.train,
            torch.optim.Optimizer.__init__,
            torch.amp.GradScaler.update,
            torch.serialization._save,
            type(torch._dynamo.callback_handler).run_start_callbacks,
            BaseProcess._bootstrap,
            threading.Thread._set_native_id,
        ),
        "shared memory": Path("/proc/self/maps").read_text().count("SYSV"),
        "variables": dict(os.environ),
        "profile function": sys.getprofile(),
    }


def has_callbacks():
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    library._ZN2at12hasCallbacksEv.restype = ctypes.c_bool
    return library._ZN2at12hasCallbacksEv()


@pytest.mark.slow
def test_starting_and_stopping_leaves_nothing_behind(tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port))
    training = Training()
    gc.collect()
    before = process_state()
    for level in ["auto", "steps", "ops", "deep"] * 2:
        with otelprof.profile(level=level):
            training.run(3)
            assert targets(tmp_path / "out") == [f"127.0.0.1:{port}"]
        eventually(lambda: process_state() == before, 10)
    assert targets(tmp_path / "out") == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    "during",
    [
        "runtime.session.Session.identify",
        "hooks.footprint.install",
        "runtime.session.Session.start_exporting",
    ],
)
@pytest.mark.slow
def test_an_interrupted_start_leaves_nothing_behind(during, record):
    training = Training()
    gc.collect()
    before = process_state()
    with (
        mock.patch(f"otelprof.{during}", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        otelprof.start()
    training.run(3)
    assert not has_callbacks()
    eventually(lambda: process_state() == before, 10)
    with record() as run:
        training.run(3)
    assert len(run.steps) == 3


def test_a_stop_leaves_no_callback():
    with otelprof.profile(level="ops"):
        assert has_callbacks()
    assert not has_callbacks()


def test_nothing_from_between_sessions_is_recorded(record):
    training = Training()
    with record(level="ops"):
        training.step()
    torch.eye(2)
    with record(level="ops") as run:
        training.step()
    assert [step.number for step in run.steps] == [0]
    assert not run.steps[0].find("aten::eye")


def test_a_second_start_replaces_the_first(record):
    training = Training()
    otelprof.start(level="steps")
    with record(level="ops") as run:
        training.step()
    assert run.steps[0]["otelprof.step.level"] == "ops"


def test_the_api_does_nothing_while_off(tmp_path):
    otelprof.stop()
    otelprof.set_step(3)
    otelprof.count("tokens", 3)
    with otelprof.step("off"):
        pass
    assert otelprof.step("off")(lambda x: x + 1)(1) == 2
    assert list(otelprof.collector().collect()) == []
    assert not (tmp_path / "out").exists()


def test_sdk_disabled_keeps_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with otelprof.profile():
        Training().run(2)
    assert not (tmp_path / "out").exists()


def test_an_internal_fault_warns_once_and_is_raised_only_in_tests(monkeypatch, capfd):
    with pytest.raises(KeyError), log.contained("a part"):
        raise KeyError
    monkeypatch.delenv("OTELPROF_STRICT")
    with log.contained("a part"):
        raise KeyError
    assert capfd.readouterr().err.count("a part is off") == 1


def test_a_missing_seam_costs_only_its_phase(record, monkeypatch, capfd):
    monkeypatch.delenv("OTELPROF_STRICT")
    monkeypatch.delattr(torch.serialization, "_save")
    with record() as run:
        Training().run(2)
    assert len(run.steps) == 2
    assert "torch.serialization" in capfd.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_signal_handler_raises_inside_our_code_reaches_the_job(error, monkeypatch):
    def handler(*_):
        raise error

    def signal_comes(*_):
        signal.raise_signal(signal.SIGUSR1)

    training = Training()
    # A model's call runs Python of ours only if it may have a parent span, which takes this module.
    importlib.import_module("opentelemetry.trace")
    monkeypatch.setattr("otelprof.core.context.marked_step", signal_comes)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error), otelprof.profile(level="deep"), torch.no_grad():
            training.loss()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_without_torch_compiles_private_calls_the_job_is_still_recorded(job):
    job.python(
        """
        del torch._C._dynamo.eval_frame._FrameExecStrategy
        import otelprof
        with otelprof.profile():
            train(range(3))
        """,
        OTELPROF=None,
        OTELPROF_STRICT=None,
        faults=1,
    )
    assert job.processes[0]["steps"]["train"]["steps"] == 3


def test_the_probe_is_built_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("OTELPROF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    monkeypatch.setattr(probe, "_compile", lambda folder: folder / "built")
    assert probe.build().name == "built"


def test_a_crash_is_reported_although_pytest_has_been_imported(job):
    job.python("import pytest; train(range(3)); 1 / 0", status=1)
    assert [each["explanation"] for each in job.processes[0]["incidents"]] == [
        "ZeroDivisionError: division by zero"
    ]


def test_a_test_that_fails_under_pytest_is_no_crash(job):
    script = job.script("def test_it(): train(range(3)); 1 / 0", "test_it.py")
    job.run("pytest", "-p", "no:cacheprovider", script, status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert job.processes[0]["incidents"] == []


def test_sampling_stacks_never_touches_the_garbage_collector(record, monkeypatch):
    switch = mock.Mock()
    monkeypatch.setattr(gc, "enable", switch)
    monkeypatch.setattr(gc, "disable", switch)
    with record(stall_after="50ms") as run, otelprof.step():
        eventually(lambda: steps_in(run.folder))
    assert any("in eventually" in step.get("code.stacktrace", "") for step in run.steps)
    assert switch.call_count == 0


@pytest.mark.parametrize("style", ["plain", "one shot", "library"])
def test_what_a_signal_handler_raises_is_never_taken_for_a_fault_of_ours(style, record):
    def handler(*arguments):
        if style == "one shot":
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        del arguments
        raise TimeoutError

    def one_shot(number, frame):
        handler()

    class Odd(Exception):
        def __str__(self):
            signal.raise_signal(signal.SIGUSR1)

    if style == "library":
        handler.__code__ = handler.__code__.replace(co_filename="/lib/site-packages/timeouts.py")
    before = signal.signal(signal.SIGUSR1, one_shot if style == "one shot" else handler)
    try:
        with record() as run, pytest.raises(TimeoutError), otelprof.step():
            raise Odd
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(run.steps), run.dropped) == (1, {})


def test_a_stop_waits_for_the_exporter_for_under_5_s(monkeypatch):
    from otelprof.runtime import session

    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(session, "time", clock)
    never_closes = mock.Mock(**{"close.return_value": False})
    session.Session(never_closes, *otelprof.runtime.lifecycle.resolve({}, None), "run").stop()
    assert 4 < clock.now < 5


def test_a_start_before_torch_is_imported_replaces_the_automatic_one(job):
    job.run("python", "-c", "import otelprof; otelprof.start(run_id='own')\nwith otelprof.step(): pass")
    assert job.summary["run_id"] == "own"
