import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.jobs import eventually, free_port, targets
from support.models import Training

import otelprof
from otelprof import log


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
        ),
        "variables": dict(os.environ),
        "profile function": sys.getprofile(),
    }


def has_callbacks():
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    library._ZN2at12hasCallbacksEv.restype = ctypes.c_bool
    return library._ZN2at12hasCallbacksEv()


def test_starting_and_stopping_leaves_nothing_behind(tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port))
    training = Training()
    gc.collect()
    before = process_state()
    for level in ["auto", "steps", "ops", "deep"] * 5:
        with otelprof.profile(level=level):
            training.run(3)
            assert targets(tmp_path / "out") == [f"127.0.0.1:{port}"]
        eventually(lambda: process_state() == before, 10)
    assert targets(tmp_path / "out") == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    "during", ["session.Watcher", "hooks.modules.install", "watcher.Watcher.wait_until_exporting"]
)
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
    assert "checkpoint" in capfd.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_signal_handler_raises_inside_our_code_reaches_the_job(error):
    def handler(*_):
        raise error

    def signal_comes_while_we_measure():
        signal.raise_signal(signal.SIGUSR1)
        return []

    training = Training()
    training.model.named_parameters = lambda **_: signal_comes_while_we_measure()
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error), otelprof.profile(level="deep"):
            training.run(2)
    finally:
        signal.signal(signal.SIGUSR1, before)
