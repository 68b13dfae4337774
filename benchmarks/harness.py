"""Turn-taking, statistics and a collector that discards what it gets."""

import contextlib
import importlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path
from unittest import mock

from rich.console import Console
from rich.table import Table


def take_turns(contenders, rounds):
    """Calls each contender once a round, in a new order, and gives each one's results."""
    order, shuffler = list(contenders), random.Random(0)
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            results[name].append(contenders[name]())
    return results


def step_times(step, warm_up, steps):
    for _ in range(warm_up):
        step()
    times = []
    for _ in range(steps):
        start = time.perf_counter_ns()
        step()
        times.append(time.perf_counter_ns() - start)
    return times


def with_interval(values, statistic=statistics.fmean):
    """The statistic and its 95 % interval, by bootstrap."""
    chooser = random.Random(0)
    drawn = sorted(statistic(chooser.choices(values, k=len(values))) for _ in range(1000))
    return statistic(values), drawn[25], drawn[974]


def show(title, columns, rows):
    table = Table(*columns, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=110).print(table, "")


def against(value, target, at_most=True):
    met = value <= target if at_most else value >= target
    return f"{'<=' if at_most else '>='} {target:g}: {'met' if met else 'MISSED'}"


@contextlib.contextmanager
def backend():
    """A collector and a scraper in a process of their own, and the variables that point at them."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        metrics_port = str(unused.getsockname()[1])
    command = [sys.executable, Path(__file__).with_name("backend.py"), metrics_port]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as process,
        tempfile.TemporaryDirectory() as folder,
    ):
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{int(process.stdout.readline())}",
            "OTEL_EXPORTER_PROMETHEUS_PORT": metrics_port,
            "OTELPROF_DIR": folder,
        }
        try:
            with mock.patch.dict(os.environ, variables), mock.patch("otelprof.core.log.say"):
                yield
            if process.poll() is not None:
                raise RuntimeError("the collector died, so these figures are without exports and scrapes")
        finally:
            process.kill()


@contextlib.contextmanager
def recording_alone(**options):
    """Records and converts with no exporter, whose start would disturb a measurement of a few steps."""
    with (
        mock.patch("otelprof.runtime.launch.exporter_command", return_value=None),
        mock.patch("otelprof.runtime.session.Session._export_on_a_thread"),
        mock.patch("otelprof.runtime.session._LONGEST_WAIT_SECONDS", 0),
        importlib.import_module("otelprof").profile(**options),
    ):
        yield


def library(source, folder):
    """Compiles one of the C++ files here."""
    from otelprof.runtime import probe

    built = Path(folder, f"{source}.so")
    subprocess.run(
        [*probe.command([Path(__file__).with_name(source)]), "-fvisibility=default", "-o", built], check=True
    )
    return built


def traffic():
    """The running backend's counts of exports and scrapes."""
    with urllib.request.urlopen(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]) as answer:
        return Counter(json.load(answer))


def scrape():
    url = f"http://127.0.0.1:{os.environ['OTEL_EXPORTER_PROMETHEUS_PORT']}/metrics"
    with urllib.request.urlopen(url) as answer:
        return answer.read().decode()


def exporter_of(job):
    """The process that has the same shared memory."""

    def segments(process):
        with contextlib.suppress(OSError):
            return {
                line.split()[4]
                for line in Path(f"/proc/{process}/maps").read_text().splitlines()
                if "SYSV" in line
            }
        return set()

    own = segments(job)
    return next(
        int(each)
        for each in os.listdir("/proc")
        if each.isdigit() and int(each) != job and segments(each) & own
    )


def mebibytes(process, field):
    return int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def cpu_seconds(process):
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
