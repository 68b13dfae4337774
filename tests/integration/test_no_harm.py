"""Varied jobs, run with otelprof and without. All that they can see of themselves must be the same."""

import json
import os
import signal
import textwrap

import pytest
from support.jobs import Job, eventually, exporters, fetch, free_port, scrape, targets, total
from support.receivers import HttpReceiver

# `work` returns once the exporter is up, if there is to be one.
OBSERVER = """
import glob, json, random, signal, threading
# The shell may have started the tests with this ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.manual_seed(0)
random.seed(0)
model = torch.nn.Linear(4, 4)

def work():
    train(range(20), model)
    time.sleep(0.01)
    while os.environ.get("OTELPROF") and not glob.glob(os.environ["OTELPROF_DIR"] + "/*/*.summary.json"):
        time.sleep(0.02)
    train(range(20), model)

def has_child():
    try:
        return os.waitpid(-1, os.WNOHANG) is not None
    except ChildProcessError:
        return False

def observe():
    print(json.dumps({
        "weights": model.weight.tolist(),
        "random": [random.random(), torch.rand(1).item()],
        "modules": sorted(name for name in sys.modules if not name.startswith("otelprof")),
        "threads": [thread.name for thread in threading.enumerate()],
        "has a child": has_child(),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "handlers": [str(type(signal.getsignal(number))) for number in signal.valid_signals()],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "variables": sorted(name for name in os.environ if not name.startswith("OTELPROF")),
    }), flush=True)
"""

JOBS = {
    "plain": "work()",
    "raises": "work(); observe(); raise KeyError('mine')",
    "marked steps": """
        import otelprof
        for number in range(3):
            with otelprof.step("request", {"number": number}):
                otelprof.count("tokens", 3)
        work()
        """,
    "loader workers": "train(torch.utils.data.DataLoader(torch.ones(8, 4), num_workers=2), model); work()",
    "counts its children": """
        signal.signal(signal.SIGCHLD, lambda *_: print("a child ended"))
        work()
        """,
    "adopts orphans": """
        import ctypes
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
        work()
        """,
    "closes its descriptors": """
        work()
        os.closerange(3, 256)
        files = [open(f"result{number}", "w") for number in range(6)]
        work()
        for file in files:
            file.write("result")
        """,
    "closes stderr": """
        os.close(2)
        result = open("result", "w")
        import otelprof
        otelprof.count("tokens", "many")
        work()
        """,
    "runs out of descriptors": """
        import resource
        # torch imports modules on first use.
        train(range(1))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = [os.dup(1) for _ in range(61)]
        train(time.sleep(0.02) for _ in range(30))
        os.closerange(3, 64)
        work()
        """,
    "daemonizes": """
        work()
        if os.fork() == 0:
            os.closerange(3, 256)
            sys.exit()
        os.wait()
        """,
    "has its own metrics": """
        work()
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.path.dirname(os.environ["OTELPROF_DIR"])
        from prometheus_client import Counter, multiprocess
        Counter("requests", "Served").inc(3)
        print([each.samples for each in multiprocess.MultiProcessCollector(None).collect()])
        """,
    "shadows libraries": """
        for name in ("json", "requests", "prometheus_client", "opentelemetry"):
            with open(f"{name}.py", "w") as module:
                module.write("open('imported', 'w')")
        work()
        """,
    "gevent after torch": """
        from gevent import monkey
        monkey.patch_all()
        work()
        """,
    "gevent before torch": "work()",
}


def outcome(folder, name, meddle=None, **variables):
    (folder / "job").mkdir(parents=True)
    with Job(folder / "job") as job:
        job.out = folder / "out"
        script = job.folder / job.script(OBSERVER + textwrap.dedent(JOBS.get(name, name)) + "\nobserve()")
        if name == "gevent before torch":
            script.write_text("from gevent import monkey; monkey.patch_all()" + script.read_text())
        process = job.start("python", script.name, OTELPROF_DIR=job.out, PYTHONPATH=job.folder, **variables)
        if meddle:
            meddle(job)
        stdout, stderr = process.communicate(timeout=120)
    assert "internal error" not in stderr
    *printed, observed = stdout.splitlines()
    return job, {
        "status": process.returncode,
        "stdout": printed,
        "stderr": [
            line.replace(str(folder), "") for line in stderr.splitlines() if not line.startswith("otelprof:")
        ],
        "files": {file.name: file.read_text() for file in job.folder.iterdir() if file.is_file()},
        **json.loads(observed),
    }


@pytest.mark.job
@pytest.mark.parametrize("name", JOBS)
def test_a_job_is_the_same_with_and_without(name, tmp_path):
    with HttpReceiver() as receiver:
        variables = {"OTEL_METRICS_EXPORTER": "otlp,prometheus", **receiver.variables}
        _, without = outcome(tmp_path / "off", name, OTELPROF=None, **variables)
        job, profiled = outcome(tmp_path / "on", name, **variables)
    assert profiled == without
    assert receiver.steps
    assert receiver.metrics
    assert job.processes[0]["finished"]


MEDDLED_WITH = """
work()
import otelprof
for _ in until("../end"):
    with otelprof.step("padded", {"padding": "x" * 8000}):
        pass
"""


def kill_once(job):
    (first,) = eventually(lambda: targets(job.out) and exporters(job.folder))
    eventually(lambda: total(scrape(targets(job.out)[0]), "otelprof_exported_spans_total"))
    os.kill(first, signal.SIGKILL)
    eventually(lambda: set(exporters(job.folder)) - {first})


def stop(job):
    (exporter,) = eventually(lambda: targets(job.out) and exporters(job.folder))
    os.kill(exporter, signal.SIGSTOP)


def starve(job):
    (exporter,) = eventually(lambda: targets(job.out) and exporters(job.folder))
    for thread in os.listdir(f"/proc/{exporter}/task"):
        os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))


def signal_as_a_scheduler_would(job):
    (exporter,) = eventually(lambda: targets(job.out) and exporters(job.folder))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        os.kill(exporter, number)
    assert scrape(targets(job.out)[0])


@pytest.mark.job
@pytest.mark.parametrize("meddle", [kill_once, stop, starve, signal_as_a_scheduler_would])
def test_the_job_does_not_notice_what_becomes_of_its_exporter(meddle, tmp_path):
    def end(job):
        job.touch("../end")

    _, without = outcome(tmp_path / "off", MEDDLED_WITH, end, OTELPROF=None)
    job, profiled = outcome(
        tmp_path / "on", MEDDLED_WITH, lambda job: (meddle(job), end(job)), OTELPROF_KEEP="all"
    )
    assert profiled == without
    if meddle is not starve:
        assert job.processes[0]["finished"]


def test_an_exporter_that_keeps_dying_is_given_up(job):
    python = job.folder / "python"
    python.write_text(f"#!/bin/sh\necho >> {job.folder}/starts\n")
    python.chmod(0o755)
    body = f"""
        import otelprof
        sys.executable = {str(python)!r}
        with otelprof.profile():
            train(range(3))
        print("done")
        """
    job.python(body, OTELPROF=None)
    assert job.stdout == "done\n"
    assert 1 <= len((job.folder / "starts").read_text()) <= 6


def test_where_no_python_can_be_started_it_exports_from_a_thread(job):
    body = """
        import otelprof, threading
        sys.executable = "/usr/bin/uwsgi"
        with otelprof.profile():
            train(range(3))
            print("otelprof-export" in [thread.name for thread in threading.enumerate()])
        """
    assert job.python(body, OTELPROF=None).stdout == "True\n"
    assert len(job.steps) == 3


def test_a_folder_that_hangs_holds_up_neither_exit_nor_scrapes(job):
    body = """
        import socket
        os.makedirs("out/run")
        os.mkfifo(f"out/run/.rank0-{socket.gethostname()}-{os.getpid()}.summary.json.tmp")
        train(until("end"))
        """
    process = job.start("python", job.script(body), OTELPROF_RUN_ID="run")
    (address,) = eventually(lambda: targets(job.out))
    eventually(lambda: total(scrape(address), "otelprof_step_number") > 100)
    job.touch("end")
    job.finish(process)
    assert job.steps


APP = """
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(40)))
time.sleep(1.5)
import otelprof

@otelprof.step("predict")
def app(environment, start_response):
    start_response("200 OK", [])
    return [str(model(torch.ones(8)).shape).encode()]
"""


def test_gunicorns_master_takes_no_port(job):
    web, port = free_port(), free_port()
    job.script(APP, "app.py")
    command = ["gunicorn", "--preload", "--no-control-socket", "--bind", f"127.0.0.1:{web}", "app:app"]
    master = job.start(*command, OTEL_EXPORTER_PROMETHEUS_PORT=port)
    assert any("Booting worker" in line for line in master.stderr)
    assert (exporters(job.folder), job.out.exists()) == ([], False)
    for _ in range(5):
        fetch(f"http://127.0.0.1:{web}/")
    eventually(lambda: targets(job.out) == [f"127.0.0.1:{port}"])
    eventually(lambda: total(scrape(f"127.0.0.1:{port}"), "otelprof_step_duration_seconds_count") == 5)
    master.terminate()
    job.finish(master)
    assert job.summary["finished"]
