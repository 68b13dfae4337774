import gc
import os

import pytest
import torch
from support.jobs import Job
from support.receivers import GrpcReceiver, HttpReceiver
from support.spans import Recording
from support.traces import Importing

import otelprof
from otelprof.core import log


def pytest_configure():
    torch.set_num_threads(1)
    for name in list(os.environ):
        if name.startswith(("OTEL_", "OTELPROF")) and name != "OTELPROF_CACHE_DIR":
            del os.environ[name]
    os.environ.update(
        OTELPROF_STRICT="1",
        OTEL_EXPORTER_PROMETHEUS_PORT="0",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
        KINETO_LOG_LEVEL="6",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "job" in item.fixturenames:
            item.add_marker(pytest.mark.job)
        elif item.get_closest_marker("job"):
            item.fixturenames.insert(0, "_probe_is_built")


@pytest.fixture(scope="session")
def _probe_is_built():
    """Otherwise the first job to need it would build it, and say so."""
    from otelprof.runtime import probe

    probe.build()


@pytest.fixture(autouse=True)
def _short_garbage_collections(_garbage_of_a_module):
    """A full collection takes a second here. In a test's first step, that would cut it into windows."""
    gc.freeze()


@pytest.fixture(scope="module")
def _garbage_of_a_module():
    """Frozen objects are never collected, so they are released after each test file."""
    yield
    gc.unfreeze()
    gc.collect()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OTELPROF_DIR", str(tmp_path / "out"))
    yield
    otelprof.stop()
    # A command that ran in this process has used up the messages that are said once.
    log.forget_topics()


@pytest.fixture
def record(tmp_path_factory, exporter_on_a_thread, _probe_is_built):
    """`with record(level="ops") as run: ...`, and then `run.steps`. Every step is kept whole."""
    return lambda **options: Recording(tmp_path_factory.mktemp("run"), **options)


@pytest.fixture
def imported(tmp_path_factory, capfd):
    """`imported(text, *flags)`, or `imported.paths(...)`. No span is folded."""
    return Importing(tmp_path_factory, capfd)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def exporter_on_a_thread(monkeypatch):
    """It starts sooner than a process, and a test can change its limits. `job` always has the process."""
    monkeypatch.setattr("otelprof.runtime.launch.exporter_command", lambda settings: None)


@pytest.fixture
def job(tmp_path, _probe_is_built):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture(params=[HttpReceiver, GrpcReceiver], ids=["http", "grpc"])
def receiver(request):
    with request.param() as receiver:
        yield receiver


@pytest.fixture
def http_receiver(monkeypatch):
    with HttpReceiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        yield receiver
