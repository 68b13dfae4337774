"""Copies of one job, each under its own observer, that take short turns on one core.

A shared machine's speed wanders by more than the costs in question, within a second. Turns of a few
steps cancel that.
"""

import contextlib
import functools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness

_START_SECONDS = 120


@contextlib.contextmanager
def _turns(connect):
    """Connects at the first turn, so that the copies start side by side."""
    with contextlib.ExitStack() as connected:

        @functools.cache
        def lines():
            opened = connected.enter_context(connected.enter_context(connect()).makefile("rw"))
            connected.callback(print, "stop", file=opened, flush=True)
            return opened

        def turn():
            print("go", file=lines(), flush=True)
            return float(lines().readline())

        yield turn


@contextlib.contextmanager
def launched(arguments, variables, make_workload, steps):
    """A new Python, as a user would start it. `arguments` make it run `job.main`."""
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as output,
    ):
        server.settimeout(_START_SECONDS)
        process = subprocess.Popen(
            [sys.executable, *arguments, make_workload.__name__, str(steps), str(server.getsockname()[1])],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": search_path, **variables},
            stdout=output,
            stderr=output,
        )
        try:
            with _turns(lambda: server.accept()[0]) as turn:
                yield turn
        except Exception:
            process.terminate()
            output.seek(0)
            print(output.read(), file=sys.stderr)
            raise
        finally:
            process.wait()


def compare(contenders, launches, rounds, warm_up=5):
    """Gives each contender's times, a list for each launch. Each is a context that gives a turn."""
    times = {name: [] for name in contenders}
    for _ in range(launches):
        with contextlib.ExitStack() as running:
            # A copy's place in the order of starts would otherwise be a bias.
            order = random.sample(list(contenders), len(contenders))
            turns = {name: running.enter_context(contenders[name]()) for name in order}
            # What a job pays only once, such as exporting its first steps, is left out.
            harness.take_turns(turns, warm_up)
            for name, each in harness.take_turns(turns, rounds).items():
                times[name].append(each)
    return times


def added(times, name, baseline):
    """The share that a contender adds to those of the baseline, and its 95 % interval over launches."""
    shares = [
        statistics.fmean(sum(on) / sum(times[off][launch]) for off in baseline) - 1
        for launch, on in enumerate(times[name])
    ]
    return harness.with_interval(shares)


def usual(times):
    return statistics.median(time for launch in times["off"] for time in launch)
