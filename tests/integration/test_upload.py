import json
import shutil
import signal
import socket

import pytest
from support.jobs import eventually, free_port, torchrun
from support.stack import Stack

import otelprof
from otelprof.core import urls
from otelprof.core.options import Options

SECRET = "wJalrXUtnFEMIK7MDENG"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("s3")) as stack:
        stack.variables = stack.start_s3("otelprof", SECRET)
        yield stack


def everything_written(job):
    files = (file for file in job.out.rglob("*") if file.is_file())
    return job.stdout + job.stderr + "".join(file.read_text(errors="replace") for file in files)


@pytest.mark.long
def test_ranks_with_no_shared_disk_meet_in_the_store_and_every_command_reads_it(job, s3):
    script = """
    import otelprof, torch.distributed as dist
    dist.init_process_group("gloo")
    otelprof.start(dir=f"out/{dist.get_rank()}")
    train(range(40), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
    """
    url = "s3://bucket/ranks"
    job.run(*torchrun(), job.script(script), OTELPROF=None, OTELPROF_UPLOAD=url, **s3.variables)
    assert SECRET not in everything_written(job)
    assert "lacks" not in job.stderr
    for file in (each for each in job.out.glob("*/*/rank*") if each.suffix != ".json"):
        assert s3.s3.cat_file(f"bucket/ranks/{file.parent.name}/{file.name}") == file.read_bytes()
    shutil.rmtree(job.out)

    def command(*arguments, **more):
        return job.run("otelprof", *arguments, OTELPROF=None, **s3.variables | more).stdout

    summary = json.loads(command("summary", url, "--json"))
    assert ([each["steps"] for each in summary["ranks"]], summary["finished"]) == ([40, 40], True)
    own = f"{url}/{summary['run_id']}"
    assert len(json.loads(command("summary", own, "--step", "7", "--json"))) == 2
    assert json.loads(command("query", url, "SELECT sum(steps)::INT n FROM steps", "--json")) == [{"n": 80}]
    assert json.loads(command("export", own, "--format", "perfetto"))["traceEvents"]
    command("report", own, "--base", url)
    assert summary["run_id"] in (job.folder / "otelprof-report.html").read_text()
    assert command("compare", own, own)
    command("summary", url, AWS_SECRET_ACCESS_KEY="wrong" + SECRET, status=1)
    assert "s3://bucket/ranks cannot be read (PermissionError)" in job.stderr
    assert SECRET not in job.stderr


def test_a_run_is_there_while_it_grows_and_after_a_kill(job, s3):
    process = job.start(
        "python", job.script("train(until('never'))"), OTELPROF_UPLOAD="s3://bucket/killed", **s3.variables
    )
    eventually(lambda: s3.s3.glob("bucket/killed/*/*.summary.json"))
    process.send_signal(signal.SIGKILL)
    job.finish(process, -signal.SIGKILL)
    assert (
        "SIGKILL"
        in job.run("otelprof", "summary", "s3://bucket/killed", OTELPROF=None, **s3.variables).stdout
    )


@pytest.mark.parametrize("trouble", ["silent", "absent"])
def test_a_store_that_is_away_costs_only_its_copy(job, http_receiver, trouble):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if trouble == "silent" else free_port()
        job.python("train(range(20))", OTELPROF_UPLOAD=f"ftp://job:{SECRET}@127.0.0.1:{port}/runs")
    assert (len(http_receiver.steps) >= 3, job.summary["finished"]) == (True, True)
    assert job.summary["dropped"]["uploads (shutdown)"] >= 2
    assert f"ftp://127.0.0.1:{port}/runs lacks" in job.stderr
    assert SECRET not in everything_written(job)


def test_a_folder_can_be_the_store(record, tmp_path):
    with record(upload=f"file://{tmp_path}/a b"):
        for _ in range(3):
            with otelprof.step("work"):
                pass
    assert otelprof.load(f"file://{tmp_path}/a b").sql("SELECT count(*) FROM steps").fetchall() == [(3,)]


def test_a_url_is_shown_without_its_secrets():
    assert urls.shown("sftp://me:p@ss/w?rd@host/runs?sig=abc") == "sftp://host/runs"
    with pytest.raises(otelprof.OptionError, match="'host/runs'"):
        Options.resolve({"upload": "me:secret@host/runs"})
