"""`os.exec*` and `os._exit` skip Python's exit handlers, and still lose no step."""

import json
import time

import pytest
from support.jobs import eventually, exporters

CHILDREN = """
import otelprof
model = torch.nn.Linear(4, 4)

def infer(calls):
    with torch.no_grad():
        for _ in range(calls):
            model(torch.ones(4))

def in_a_child(work, status=0):
    if (child := os.fork()) == 0:
        work()
        os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
"""
# The file exists and may be run, so only the exec itself can tell that it is no program.
NO_PROGRAM = """
open("junk", "w").close()
os.chmod("junk", 0o755)

def fail_to_exec():
    for name in "./junk", "missing":
        try:
            os.execvp(name, [name])
        except OSError as error:
            print(type(error).__name__)
"""


def ask(job, *arguments):
    eventually(lambda: not exporters(job.folder))
    return json.loads(job.run("otelprof", *arguments, "--json").stdout)


def count(job, name):
    return ask(job, "query", job.out, f"SELECT sum(steps) AS n FROM steps WHERE name = '{name}'")[0]["n"]


def summary(job):
    return ask(job, "summary", job.out)


@pytest.mark.parametrize(
    ("call", "status", "exporter"),
    [
        ("os.execlp('true', 'true')", 0, "process"),
        ("os.execve('/bin/sh', ['sh', '-c', 'exit 3'], {})", 3, "process"),
        (
            "assert os.execve in os.supports_fd; os.execve(os.open('/bin/true', 0), ['true'], {})",
            0,
            "process",
        ),
        ("os.execlp('true', 'true')", 0, "thread"),
    ],
    ids=["by name", "of a program that fails", "by descriptor", "exporter on a thread"],
)
def test_a_job_that_execs_has_finished_with_all_its_steps(call, status, exporter, job):
    job.python(f"train(range(30)); {call}", status, OTELPROF_EXPORTER=exporter)
    assert (count(job, "train"), summary(job)["finished"]) == (30, True)


def test_the_new_program_inherits_no_child(job):
    job.python("train(range(3)); os.execlp('cat', 'cat', f'/proc/self/task/{os.getpid()}/children')")
    assert job.stdout == ""


def test_a_job_that_execs_itself_keeps_both_lives_and_counts_their_time_once(job):
    began = time.monotonic_ns()
    job.python("""
        train(range(20))
        if len(sys.argv) == 1:
            time.sleep(4)
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
        """)
    elapsed = time.monotonic_ns() - began
    assert "cannot" not in job.stderr
    assert (count(job, "train"), summary(job)["finished"]) == (40, True)
    assert sum(summary(job)["run_ns"].values()) < elapsed


def test_recording_goes_on_after_a_failed_exec_and_a_later_death_is_one(job):
    body = """
import otelprof
train(fail_to_exec() if number == 5 else None for number in range(10))
with otelprof.step("open"):
    fail_to_exec()
time.sleep(0.5)
os.kill(os.getpid(), 9)
"""
    job.python(NO_PROGRAM + body, status=-9)
    assert job.stdout.split() == ["OSError", "FileNotFoundError"] * 2
    assert (count(job, "train"), count(job, "open"), summary(job)["finished"]) == (10, 1, False)
    assert "still_open" not in json.dumps(summary(job))


def test_recording_starts_afresh_after_a_failed_exec_where_the_exporter_is_a_thread(job):
    job.python(NO_PROGRAM + "train(range(4)); fail_to_exec(); train(range(5))", OTELPROF_EXPORTER="thread")
    assert count(job, "train") == 9


def test_a_step_that_an_exec_cuts_off_is_counted_as_lost(job):
    job.python(CHILDREN + "infer(3)\nwith otelprof.step('open'): os.execlp('true', 'true')")
    assert count(job, "infer") == 3
    assert "still_open" in json.dumps(summary(job))


def test_a_window_ends_at_an_exec(job):
    job.python("[torch.ones(4, 4) @ torch.ones(4, 4) for _ in range(500)]; os.execlp('true', 'true')")
    assert count(job, "window") >= 1


@pytest.mark.parametrize(
    ("work", "name"),
    [
        ("infer(10)", "infer"),
        ("train(range(10))", "train"),
        ("(infer(10), os.execlp('true', 'true'))", "infer"),
    ],
)
def test_forked_children_keep_their_steps(work, name, job):
    job.python(CHILDREN + f"for _ in range(6): in_a_child(lambda: {work})")
    assert "died" not in job.stderr
    assert (count(job, name), summary(job)["finished"]) == (60, True)


def test_a_child_that_exits_with_an_error_has_died_and_keeps_its_steps(job):
    job.python(CHILDREN + "in_a_child(lambda: train(range(10)), status=3)")
    assert (count(job, "train"), summary(job)["finished"]) == (10, False)


def test_children_that_ran_no_model_leave_nothing(job):
    body = """
import subprocess
in_a_child(lambda: None)
in_a_child(lambda: [torch.ones(4) + 1 for _ in range(5000)])
in_a_child(lambda: os.execlp("true", "true"))
subprocess.run("true", preexec_fn=os.getpid, check=True)
"""
    job.python(CHILDREN + body)
    assert (job.stderr, job.out.exists(), exporters(job.folder)) == ("", False, [])


def test_an_exporter_that_never_answers_delays_the_exit_briefly_and_no_signal_prevents_it(job):
    body = """
import dataclasses, signal
from otelprof.runtime import launch

command, silent = launch.exporter_command, [b"/bin/sleep", b"6"]
launch.exporter_command = lambda settings: dataclasses.replace(command(settings), arguments=silent)
otelprof.stop()
otelprof.runtime.lifecycle.start_from_environment()
infer(3)
print(time.monotonic(), flush=True)
if sys.argv[1] == "interrupted":
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.alarm(1)
os._exit(5)
"""
    for how in "interrupted", "alone":
        process = job.start("python", job.script(CHILDREN + body), how, OTELPROF_STRICT=None)
        process.wait()
        ended = time.monotonic()
        assert ended - float(job.finish(process, status=5).stdout) < 4
    assert "steps may be lost" in job.stderr
