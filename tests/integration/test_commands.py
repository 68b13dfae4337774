import json
import os
import signal
import socket

import pytest
from click.testing import CliRunner
from support.jobs import ROOT, eventually, free_port, targets
from support.models import Training

import otelprof
from otelprof.analysis.summary import of_run as analysis
from otelprof.cli import main
from otelprof.tables import encoding
from otelprof.tables.process import Process
from otelprof.tables.run import Run


def invoke(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


def test_the_demo_shows_its_lines_and_its_stall(job):
    job.run("otelprof", "run", "python", ROOT / "examples/train_gpt.py", "--steps", "60", OTELPROF=None)
    assert job.stdout.startswith("step    0")
    summary = [line for line in job.stderr.splitlines() if not line.startswith("otelprof:")]
    assert max(map(len, summary)) <= 100
    assert "train: 60 steps" in job.stderr
    assert "train_gpt.py:" in job.stderr.partition("By phase")[2]
    assert "train 30: data" in job.run("otelprof", "summary", "--all", OTELPROF=None).stdout


def test_run_passes_on_flags_arguments_and_status(job):
    script = job.script("train(range(5)); print(sys.argv[1:]); sys.exit(7)")
    job.run(
        "otelprof",
        "run",
        "--keep",
        "all",
        "--",
        "python",
        script,
        "--level",
        "$HOME; x",
        status=7,
        OTELPROF=None,
    )
    assert job.stdout == "['--level', '$HOME; x']\n"
    assert len(job.steps) == 5


def test_run_passes_on_signals_and_dies_as_the_job_did(job):
    process = job.start("otelprof", "run", "python", job.script("train(until('never'))"), OTELPROF=None)
    eventually(lambda: targets(job.out))
    process.terminate()
    assert "The process died in step" in job.finish(process, status=-signal.SIGTERM).stderr


COUNTS_SIGNALS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {15})
print(flush=True)
signal.sigwait({15})
sys.exit(2 if signal.sigtimedwait({15}, 1) else 1)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_run_delivers_a_signal_once(send, job):
    process = job.start("otelprof", "run", "python", "-c", COUNTS_SIGNALS, OTELPROF=None)
    process.stdout.readline()
    send(process.pid, signal.SIGTERM)
    job.finish(process, status=1)


@pytest.mark.parametrize(
    "shell", ["exec {} 2>&-", "exec {} 2>/dev/full", "trap '' CHLD; exec {}", "exec 2> >(true); exec {}"]
)
def test_run_passes_on_the_status_whatever_has_become_of_its_stderr_or_signals(shell, job):
    command = f"otelprof run python {job.script('train(range(2)); sys.exit(7)')}"
    job.run("bash", "-c", shell.format(command), status=7, OTELPROF=None)


def test_run_does_not_show_an_earlier_run(job):
    with otelprof.profile():
        Training().run(2)
    assert "nothing was recorded" in job.run("otelprof", "run", "true", OTELPROF=None).stderr


def test_run_names_a_missing_command(job):
    assert "cannot run 'nonesuch'" in job.run("otelprof", "run", "nonesuch", status=127).stderr


def test_summary_shows_the_latest_run(tmp_path):
    for run_id, steps in (("first", 3), ("second", 5)):
        with otelprof.profile(run_id=run_id, level="ops"):
            Training().run(steps)
    latest = json.loads(invoke("summary", "--json").stdout)
    assert (latest["run_id"], latest["steps"][0]["count"], latest["finished"]) == ("second", 5, True)
    assert "train: 3 steps" in invoke("summary", tmp_path / "out/first").stdout


def test_summary_shows_names_as_text():
    with otelprof.profile(), otelprof.step("[red]\x1b[2J:smile:" + "x" * 300):
        pass
    output = invoke("summary").stdout
    assert "[red]\\x1b[2J:smile:" in output
    assert max(map(len, output.splitlines())) <= 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "truncated"),
        ("[]", "Expected `object`, got `array`"),
        ('{"format": 99}', "needs a newer otelprof"),
    ],
)
def test_summary_names_a_file_it_cannot_read_and_shows_the_rest(tmp_path, capfd, content, message):
    with otelprof.profile(run_id="run"):
        Training().run(2)
    (tmp_path / "out/run/bad.summary.json").write_text(content)
    assert "train: 2 steps" in invoke("summary").stdout
    assert message in capfd.readouterr().err


def test_summary_of_nothing_says_what_to_do(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        result = invoke("summary", folder)
        assert (result.exit_code, str(folder) in result.output) == (1, True)


def test_doctor_passes_a_healthy_set_up(job, http_receiver):
    job.run("otelprof", "doctor", OTELPROF=None)
    assert {line.split()[0] for line in job.stdout.splitlines()} <= {"ok", "note"}
    assert f"{http_receiver.url} answers" in job.stdout


def test_doctor_says_how_to_mend_each_fault(job):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        job.run(
            "otelprof",
            "doctor",
            status=1,
            CXX="nonesuch",
            OTELPROF_CACHE_DIR=job.folder / "cache",
            TMPDIR=job.folder,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}",
            OTEL_EXPORTER_PROMETHEUS_PORT=busy.getsockname()[1],
        )
    assert job.stderr == ""
    for remedy in ("Install g++", "Check that the collector runs", "takes a free port"):
        assert remedy in job.stdout


@pytest.mark.long
def test_after_build_no_compiler_is_needed(job):
    cache = {"OTELPROF_CACHE_DIR": job.folder / "cache", "TMPDIR": job.folder}
    assert job.run("otelprof", "build", OTELPROF=None, **cache).stdout.startswith(str(job.folder / "cache"))
    assert job.python("train(range(2))", CXX="nonesuch", **cache).steps[1].find("aten::linear")


def test_capture_keeps_the_next_steps_of_a_launchers_children(job):
    script = job.script("train(until('end'))")
    launcher = job.start("otelprof", "run", "--level", "steps", "python", script, OTELPROF=None)
    eventually(lambda: list(job.out.rglob("*.summary.json")))
    assert "will keep its next 2 steps" in invoke("capture", launcher.pid, "--steps", 2).stdout

    def requested():
        return [step for step in job.steps if step["otelprof.step.keep_reason"] == "requested"]

    eventually(requested)
    job.touch("end")
    job.finish(launcher)
    assert [(step["otelprof.step.level"], len(step.find("aten::linear"))) for step in requested()] == [
        ("deep", 1)
    ] * 2


def test_capture_of_a_process_that_is_not_recording_fails(job):
    result = invoke("capture", job.start("sleep", "60", OTELPROF=None).pid)
    assert (result.exit_code, "OTELPROF=1" in result.output) == (1, True)


def test_the_verdict_says_that_recording_ended_early(record):
    with record() as run:
        Training().run(2)
    process = encoding.decoder(Process).decode(json.dumps({**run.summary, "fault": "odd"}))
    verdict = analysis.analyse(Run([process])).verdict
    assert verdict.startswith("Recording ended early, after an internal error (odd).")
