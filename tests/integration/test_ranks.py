"""Hangs, stragglers, transfers and restarts."""

import json
import os
import pickle

import pytest
from support import doubles
from support.jobs import ROOT, eventually, torchrun

import otelprof
from otelprof.tables.run import NoRun

EVIDENCE = ROOT.parent / "shared/evidence"
needs_evidence = pytest.mark.skipif(not EVIDENCE.is_dir(), reason="the public files are not here")


@needs_evidence
@pytest.mark.parametrize("name", ["hang-device-error", "hang-held-gil", "uneven-stages"])
def test_public_jobs_name_their_ranks(name):
    expected = json.loads((EVIDENCE / "expected.json").read_text())[name]
    (found,) = otelprof.load(EVIDENCE / name).summary["findings"]
    assert found["ranks"] == expected["ranks"]
    if "slowdown" in expected:
        assert 1 / (1 - found["share"]) == pytest.approx(expected["slowdown"], rel=0.1)


@needs_evidence
def test_public_collectives_split_as_their_kernels_do():
    expected, run = (
        json.loads((EVIDENCE / "expected.json").read_text())["dlrm"],
        otelprof.load(EVIDENCE / "dlrm"),
    )
    transfers = run.sql("SELECT sum(transfer_ns) FROM collectives GROUP BY rank").fetchall()
    assert transfers == [(sum(each["transfer_ns"] for each in expected),)] * 8
    assert sum(each["transfer_ns_per_step"] for each in run.summary["collectives"]) == transfers[0][0]
    assert "exposed_communication" not in {each["kind"] for each in run.summary["findings"]}


@needs_evidence
def test_dumps_as_json_and_a_rank_with_none(tmp_path):
    for file in (EVIDENCE / "hang-held-gil").iterdir():
        if file.name != "_dump_9":
            (tmp_path / f"{file.name}.json").write_text(
                json.dumps(pickle.loads(file.read_bytes())), "utf-8-sig"
            )
    summary = otelprof.load(tmp_path).summary
    assert (summary["findings"][0]["ranks"], summary["missing_ranks"]) == ([9, 14], [9])
    assert "Rank 9: no dump" in summary["verdict"]


def test_a_pickle_never_runs_code(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "dump_0").write_bytes(pickle.dumps({"entries": [Harmful()]}))
    with pytest.raises(NoRun, match=r"would call \w+\.mkdir"):
        otelprof.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_one_of_each_fault_in_random_gloo_jobs(job):
    job.run("python", "-m", "benchmarks", "rank_faults", SEEDS="10-17", PYTHONPATH=ROOT, OTELPROF=None)
    assert job.stdout.count("\nok ") >= 7, job.stdout


def test_a_job_s_own_dumps_agree_with_its_summary(job):
    script = """
    import threading, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def dump():
        time.sleep(2.5)
        os.makedirs("dumps", exist_ok=True)
        open(f"dumps/trace_{rank}", "wb").write(torch._C._distributed_c10d._dump_fr_trace())

    def batches():
        for step in range(20):
            if step == 9:
                threading.Thread(target=dump).start()
            dist.barrier() if (rank, step) == (1, 9) else dist.all_reduce(torch.ones(5))
            yield
    train(batches())
    """
    job.start(*torchrun(3), job.script(script), OTELPROF_STALL_AFTER="1s")
    eventually(lambda: len([each for each in job.folder.glob("dumps/*") if each.stat().st_size]) == 3)
    eventually(lambda: sum(each["kind"] == "stalled" for each in job.summary["incidents"]) == 3)
    for summary in (job.summary, otelprof.load(job.folder / "dumps").summary):
        found = summary["findings"][0]
        assert (found["kind"], found["ranks"]) == ("mismatch", [1])
        assert found["title"].startswith("Rank 1 called barrier at train.py:")
        assert "where ranks 0 and 2 called all_reduce of 20 B (float [5])" in found["title"]
    rows = otelprof.load(job.out).sql("SELECT DISTINCT process_group, kind, calls, bytes FROM collectives")
    assert eventually(rows.fetchall) == [("0", "all_reduce", 1, 20)]


def test_nccl_s_swapped_order_is_found_though_every_host_has_launched_both(job):
    script = """
    import torch.distributed as dist
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    groups = [dist.new_group(group_desc=name) for name in ("tp", "dp")]
    model, tensor = torch.nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")

    def batches():
        for step in range(30):
            for group in groups[:: -1 if (rank, step) == (1, 20) else 1]:
                dist.all_reduce(tensor, group=group)
            torch.cuda.synchronize()
            yield tensor
    train(batches(), model)
    """
    job.start(*torchrun(), job.script(script), **doubles.variables(), OTELPROF_STALL_AFTER="3s")
    eventually(lambda: len(list(job.out.glob("*/*.summary.json"))) == 2, 120)
    found = eventually(lambda: [each for each in job.summary["findings"] if each["kind"] == "mismatch"])
    assert found[0]["ranks"] == [1]
    assert (
        "in group dp (ranks 0 and 1), and has left out or put off its usual all_reduce" in found[0]["title"]
    )
    assert {each["description"]: each["transfer_ns_per_step"] > 0 for each in job.summary["collectives"]} == {
        "tp": True,
        "dp": True,
    }


def test_attempts_follow_each_other(job):
    script = """
    import otelprof
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    def batches():
        for step in range(20 * (attempt == "1"), 50):
            otelprof.set_step(step)
            otelprof.count("samples", 4)
            time.sleep(0.05)
            if step == 19:
                torch.save(torch.ones(10**6), "checkpoint")
            if (attempt, step) == ("0", 40):
                raise RuntimeError("bad batch")
            yield
    print(time.time())
    train(batches())
    print(time.time())
    """
    job.run(*torchrun(1), "--max-restarts", "1", job.script(script))
    first, *_, last = map(float, job.stdout.split())
    summary = job.summary
    found = next(each for each in summary["findings"] if each["kind"] == "restarts")
    assert (tuple(found["steps"]), summary["steps"][0]["timeline"][-1][0]) == ((20, 39), 49)
    assert found["advice"].startswith("Mend what ends the job")
    assert summary["lost_ns"]["repeated_steps"] == pytest.approx(20 * summary["steps"][0]["mean_ns"], rel=0.3)
    assert summary["work_per_second"]["samples"] <= 4 / 0.05 * 1.05
    assert sum(summary["run_ns"].values()) / 1e9 > last - first
    assert summary["goodput"] < 50 * 0.06 / (last - first)
