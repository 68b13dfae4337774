"""Whatever the job or its machine does, otelprof does it no harm."""

import signal
import subprocess
import threading
import time

import pytest
import torch
from support.models import Training
from torch.profiler import record_function

import otelprof
from otelprof.runtime import probe

ENDINGS = {
    "sys.exit": ("sys.exit(3)", 3),
    "exception": ("raise KeyError('mine')", 1),
    "ctrl-c": ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
    "sigterm": ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
    "handler": (
        "signal.signal(15, lambda *_: sys.exit('mine')); os.kill(os.getpid(), 15); time.sleep(60)",
        1,
    ),
    # A signal that the job has blocked, to wait for it, must not be taken by a thread of ours.
    "sigwait": (
        "signal.pthread_sigmask(signal.SIG_BLOCK, {15}); os.kill(os.getpid(), 15);"
        "time.sleep(0.2); sys.exit(int(signal.sigwait({15})))",
        15,
    ),
}


@pytest.mark.parametrize(("ending", "status"), ENDINGS.values(), ids=ENDINGS)
def test_a_job_ends_as_it_would_have(ending, status, job):
    body = f"""
        import glob, signal
        # A shell that starts the tests in the background has them ignore it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        train(range(3))
        while not glob.glob("out/*/*.json"):
            time.sleep(0.01)
        {ending}
        """
    job.python(body, status=status, OPENBLAS_NUM_THREADS=1)
    own = [line for line in job.stderr.splitlines() if line not in job.said]
    assert not any("otelprof" in line.lower().replace(str(job.folder), "") for line in own)
    assert ("mine" in "".join(own)) == ("mine" in ending)
    assert job.processes[0]["finished"] == (status != -signal.SIGTERM)


def test_thousands_of_short_lived_threads(record):
    with record(level="ops", max_spans=10) as run, otelprof.step():
        for _ in range(3000):
            thread = threading.Thread(target=torch.ones, args=(1,))
            thread.start()
            thread.join()
    assert (run.summary["steps"]["train"]["ops"]["aten::ones"]["calls"], run.dropped) == (3000, {})


def test_ranges_that_end_on_another_thread_or_never(record):
    training, moved, endless = Training(), record_function("moved"), []
    with record(level="ops") as run:
        moved.__enter__()
        thread = threading.Thread(target=moved.__exit__, args=(None, None, None))
        thread.start()
        thread.join()
        training.step()
        endless += [record_function("endless").__enter__() for _ in range(600)]
        training.run(2)
    assert "otelprof.unfinished" not in run.steps[0].find("moved")[0].attributes
    assert (len(run.steps), run.dropped["ranges", "never_ended"] >= 88) == (3, True)
    assert len(run.steps[2].find("aten::addmm")) == 2


def test_a_step_with_more_ops_than_nodes_and_steps_with_more_names_than_the_table(record):
    rows = torch.ones(1000)
    # Collecting drains the rings, so they cannot overflow however slow the drain thread is.
    drain = otelprof.collector().collect
    with record(level="ops", max_spans=10) as run:
        with otelprof.step("vast"):
            for _ in range(15):
                for _ in range(10):
                    rows.unbind()
                next(drain())
        for number in range(20):
            with otelprof.step("names"):
                for name in range(1000):
                    with record_function(f"{number} {name}"):
                        pass
            next(drain())
    ops = {name: op["calls"] for name, op in run.summary["steps"]["vast"]["ops"].items()}
    assert ops == {"aten::unbind": 150, "aten::select": 150_000, "aten::as_strided": 150_000}
    assert sum(1 + span.get("otelprof.folded.spans", 0) for span in run.steps[0].walk()) > 300_150
    assert (len(run.steps), run.dropped) == (21, {})


def test_a_full_disk(job):
    job.python(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        train(time.sleep(0.01) for _ in range(100))
        """,
        OTELPROF_KEEP="all",
        OTELPROF_LEVEL="steps",
        OTELPROF_MAX_SPANS=1,
    )
    (totals,) = job.processes
    # On a busy machine a finding adds a span or two.
    findings = totals["exported_spans"] + totals["dropped"][0][2] - 100
    assert 0 <= totals["exported_spans"] - len(job.steps) <= findings <= 4
    assert sum("cannot write" in line for line in job.said) == 1
    assert all(file.read_bytes()[-1:] in b"\n" for file in job.out.glob("*/*.jsonl"))


@pytest.mark.long
def test_eight_ranks_build_once_with_a_read_only_home_and_a_spoilt_cache_is_rebuilt(job):
    # As slow as a compiler, but without its cost.
    compiler = job.folder / "compiler"
    compiler.write_text(
        f'#!/bin/bash\necho >> {job.folder}/builds; sleep 3; cp {probe.build()} "${{@: -1}}"\n'
    )
    compiler.chmod(0o755)
    # Not even root can write in /proc.
    nowhere = {"HOME": "/proc", "XDG_CACHE_HOME": None, "OTELPROF_CACHE_DIR": None, "OTELPROF_DIR": None}
    variables = {**nowhere, "TMPDIR": job.folder, "CXX": compiler}
    command = ["sh", "-c", f"cd /proc && python {job.folder / job.script('train(range(2))')}"]
    for process in [job.start(*command, **variables) for _ in range(8)]:
        assert sum("cannot write" in line for line in job.finish(process).said) == 1
    assert (job.folder / "builds").read_text() == "\n"
    (library,) = job.folder.glob("otelprof-*/*/probe-*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert "built the probe" in job.run(*command, **variables).stderr


JUMPING_CLOCK = """
#include <dlfcn.h>
#include <time.h>
long jump;
extern "C" int clock_gettime(clockid_t clock, timespec* now) {
  static auto real = (int (*)(clockid_t, timespec*))dlsym(RTLD_NEXT, "clock_gettime");
  const int result = real(clock, now);
  now->tv_sec += clock == CLOCK_REALTIME ? jump : 0;
  return result;
}
"""


def test_a_clock_that_jumps_moves_steps_and_stretches_none(job):
    library = job.folder / "clock.so"
    subprocess.run(
        [*probe.compiler(), "-xc++", "-shared", "-fPIC", "-", "-o", library],
        input=JUMPING_CLOCK,
        text=True,
        check=True,
    )
    job.python(
        """
        import ctypes, otelprof
        for jump in (86400, -86400):
            with otelprof.step():
                ctypes.c_long.in_dll(ctypes.CDLL(None), "jump").value = jump
                time.sleep(0.05)
            time.sleep(0.5)
        """,
        LD_PRELOAD=library,
    )
    assert [(step.number, round((step.start - time.time_ns()) / 86400e9)) for step in job.steps] == [
        (1, -1),
        (0, 1),
    ]
    assert (max(step.duration for step in job.steps) < 30e9, job.processes[0]["stalls"]) == (True, 0)
