"""What otelprof's processes, descriptors and memory mean for a job that looks after its own."""

import os
import select
import signal
import subprocess
import sys

import pytest
from support.jobs import eventually, exporters, targets

UP = """
import glob
def until_exporting():
    while not glob.glob("out/*/*.summary.json"):
        time.sleep(0.01)
        yield
train(until_exporting())
"""


def is_closed(pipe):
    while select.select([pipe], [], [], 0)[0]:
        if not os.read(pipe.fileno(), 65536):
            return True
    return False


def in_namespaces(*flags):
    command = ["unshare", "--map-root-user", *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("no namespace can be made here")
    return command


def test_output_that_the_job_redirects_is_let_go_and_followed(job):
    body = """
log = os.open("log", os.O_WRONLY | os.O_CREAT)
os.dup2(log, 1), os.dup2(log, 2)
train(until("end"))
os.kill(os.getpid(), 9)
"""
    process = job.start("python", job.script(UP + body), OTEL_TRACES_EXPORTER="console")
    eventually(lambda: is_closed(process.stdout) & is_closed(process.stderr))
    assert process.poll() is None
    job.touch("end")
    eventually(lambda: "otelprof: the process died" in (job.folder / "log").read_text())


def test_a_stopped_exporter_still_reports_a_death_and_lets_go_of_stderr(job):
    process = job.start("python", job.script(UP + "train(until('end')); os._exit(3)"))
    (exporter,) = eventually(lambda: targets(job.out) and exporters(job.folder))
    eventually(lambda: list(job.out.glob("*/*.summary.json")))
    os.kill(exporter, signal.SIGSTOP)
    job.touch("end")
    assert "the process died" in job.finish(process, status=3).stderr


ENDS_ITS_DESCENDANTS = """
import psutil
descendants = psutil.Process().children(recursive={recursive})
for each in descendants:
    each.terminate()
    time.sleep(0.1)  # A busy host can hold the job up between two signals.
print(len(descendants), len(psutil.wait_procs(descendants, timeout=60)[1]))
train(range(5))
"""


@pytest.mark.parametrize("recursive", [True, False])
@pytest.mark.parametrize("role", ["first process", "subreaper"])
def test_a_job_that_adopts_orphans_can_end_its_descendants(role, recursive, job):
    adopts = "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)" * (role == "subreaper")
    script = job.script(adopts + UP + ENDS_ITS_DESCENDANTS.format(recursive=recursive))
    job.run(*(in_namespaces("--pid", "--fork", "--mount-proc") * (role != "subreaper")), "python", script)
    assert (job.stdout, job.summary["finished"]) == (f"{1 + recursive} 0\n", True)


def test_with_the_exporter_on_a_thread_there_is_nothing_that_criu_refuses(job):
    body = """
import psutil
streams = {os.readlink(f"/proc/self/task/{each}/fd/1") for each in os.listdir("/proc/self/task")}
print(psutil.Process().children(recursive=True), "SYSV" in open("/proc/self/maps").read(), len(streams))
"""
    command = in_namespaces("--pid", "--fork", "--mount-proc")
    job.run(*command, "python", job.script(UP + body), OTELPROF_EXPORTER="thread")
    assert (job.stdout, job.summary["finished"]) == ("[] False 1\n", True)
    assert job.processes[0]["host_memory"]["peak_bytes"] > 0


def test_the_address_space_grows_by_no_more_than_the_manual_says(job):
    body = """
def mapped():
    return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE") >> 20
import otelprof
train(range(2))
before = mapped()
with otelprof.profile():
    train(time.sleep(0.01) for _ in range(100))
    print(mapped() - before)
"""
    assert int(job.python(body, OTELPROF=None).stdout) <= 130


def test_an_exporter_that_is_slow_to_start_is_never_joined_by_a_second(job):
    python = job.folder / "python"
    python.write_text(
        f'#!/bin/sh\necho >> starts\nwhile [ ! -e go ]; do sleep 0.05; done\nexec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    # Its monotonic clock leaps by an hour while the exporter has yet to attach.
    leaping = job.folder / "clock.so"
    source = """
        #include <dlfcn.h>
        #include <time.h>
        long leap;
        int clock_gettime(clockid_t clock, struct timespec* now) {
          int result = ((int (*)(clockid_t, struct timespec*))dlsym(RTLD_NEXT, "clock_gettime"))(clock, now);
          now->tv_sec += clock == CLOCK_MONOTONIC ? leap : 0;
          return result;
        }"""
    compile = ["cc", "-xc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-", "-o", leaping]
    subprocess.run(compile, input=source, text=True, check=True)
    body = f"""
        import ctypes, otelprof.runtime.lifecycle, select
        sys.executable = {str(python)!r}
        otelprof.runtime.lifecycle.start_from_environment()
        train(until("starts"))
        ctypes.c_long.in_dll(ctypes.CDLL(None), "leap").value = 3600
        select.select([], [], [], 1)
        ctypes.c_long.in_dll(ctypes.CDLL(None), "leap").value = 0
        open("go", "w").close()
        """
    job.python(body, OTELPROF=None, LD_PRELOAD=leaping)
    assert ((job.folder / "starts").read_text(), job.summary["finished"]) == ("\n", True)


def test_names_that_would_outgrow_the_channels_totals_cost_no_steps(record):
    import torch

    import otelprof

    drain = otelprof.collector().collect
    with record(level="steps", keep="auto") as run:
        for name in range(32):
            for _ in range(3):
                with otelprof.step(f"step {name}"):
                    for number in range(60):
                        with torch.profiler.record_function(f"{number}" + "\1" * 1000):
                            pass
                next(drain())
    assert [each["steps"] for each in run.summary["steps"].values()] == [3] * 32
    assert ("totals", "too_large") not in run.dropped
    # Ranges travel in the steps' rows, and a row that finds no room is counted.
    lost = sum(count for (what, _), count in run.dropped.items() if what == "history_rows")
    assert sum(row.get("steps", 1) for row in run.summary["overall"]) + lost == 3 * 32
    assert any(row.get("ranges") for row in run.summary["overall"])


@pytest.mark.parametrize("filled_by", ["its own traces", "the job"])
def test_on_a_full_disk_the_last_summary_is_still_written(filled_by, job):
    fill = "os.system('cat /dev/zero > out/filler 2> /dev/null')" * (filled_by == "the job")
    script = job.script(f"{UP}time.sleep(0.5)\n{fill}\ntrain(range(400))\nprint('done')")
    mount = "mkdir out && mount -t tmpfs -o size=600k none out"
    steps = f"{mount} && python {script} && rm -f out/filler && cp -r out kept"
    keep = "all" if filled_by == "its own traces" else "auto"
    job.run(*in_namespaces("--mount"), "sh", "-c", steps, OTELPROF_KEEP=keep, OTELPROF_LEVEL="ops")
    job.out = job.folder / "kept"
    (totals,) = job.processes
    assert (totals["finished"], totals["steps"]["train"]["steps"] > 400) == (True, True)
    assert any(reason in ("unwritable", "disk_full") for _, reason, _ in totals["dropped"])
    assert not list(job.out.glob("*/.*"))
