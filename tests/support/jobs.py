"""Real processes, run as users run them."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from support.spans import processes_in, steps_in, summary_in

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent

# Building a stock optimizer imports the compiler, which would double the time of most jobs.
PRELUDE = """
import os, sys, time, torch

class Descent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def add_param_group(self, group):
        self.param_groups.append(group)

    def step(self):
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter -= 1e-3 * parameter.grad
                parameter.grad = None

def train(batches, model=None):
    model = model or torch.nn.Linear(4, 4)
    optimizer = Descent(model.parameters())
    for batch in batches:
        model(batch if torch.is_tensor(batch) else torch.ones(2, 4)).sum().backward()
        optimizer.step()

def until(file):
    while not os.path.exists(file):
        time.sleep(0.005)
        yield
"""


def eventually(check, seconds=60):
    """Waits for a condition, never for a time."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return result


def free_port(run_of=1):
    while True:
        with contextlib.ExitStack() as held, contextlib.suppress(OSError, OverflowError):
            port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for following in range(port + 1, port + run_of):
                held.enter_context(socket.create_server(("127.0.0.1", following)))
            return port


def program(name):
    """A real program's path. Without it a test is skipped, except in CI."""
    path = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]))
    return path or _missing(name)


def installed(name):
    """The same for a folder."""
    return folder if (folder := ROOT / ".tools" / name).is_dir() else _missing(name)


def _missing(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; .ci/run installs it")


def fetch(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=10) as response:
        return response.read().decode()


def targets(folder):
    return sorted(
        json.loads(file.read_text())[0]["targets"][0] for file in Path(folder).glob("targets/*.json")
    )


def scrape(address):
    text = fetch(f"http://{address}/metrics", Accept="application/openmetrics-text; version=1.0.0")
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def exporters(folder):
    """The process ids of the exporters of jobs that run in this folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text() == "otelprof-export\n" and (process / "cwd").resolve(
                True
            ) == folder:
                found.append(int(process.name))
    return found


def torchrun(ranks=2):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [BIN / "torchrun", "--nproc-per-node", str(ranks), *address]


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.out = folder / "out"
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._started:
            if process.poll() is None:
                # A launcher must get the chance to end its ranks.
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def script(self, body, name="train.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(body))
        return name

    def start(self, *command, **variables):
        environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "OTELPROF": "1", **variables}
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env={name: str(value) for name, value in environment.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def finish(self, process, status=0, faults=0):
        stdout, stderr = process.communicate(timeout=240)
        assert process.returncode == status, stderr
        assert stderr.count("internal error") == faults, stderr
        self.stdout, self.stderr = stdout, stderr
        self.said = [line for line in stderr.splitlines() if line.startswith("otelprof:")]
        return self

    def run(self, *command, status=0, faults=0, **variables):
        return self.finish(self.start(*command, **variables), status, faults)

    def python(self, body, status=0, **variables):
        return self.run("python", self.script(body), status=status, **variables)

    def touch(self, name):
        (self.folder / name).touch()

    @property
    def summary(self):
        return summary_in(self.out)

    @property
    def steps(self):
        return steps_in(self.out)

    @property
    def processes(self):
        return processes_in(self.out)
