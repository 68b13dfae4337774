"""Hangs, stragglers, transfers and restarts."""

import json
import os
import pickle
import random

import pytest
from otelprof.model.samples import add_samples
from support import doubles
from support.jobs import ROOT, eventually, torchrun
from support.made_up import MS, made_up

import otelprof
from otelprof.analysis.summary import of_run as analysis
from otelprof.tables.collectives import Sums
from otelprof.tables.rows import Row
from otelprof.tables.run import NoRun, Run
from otelprof.tables.step_tables import Tables

EVIDENCE = ROOT.parent / "shared/evidence"
needs_evidence = pytest.mark.skipif(not EVIDENCE.is_dir(), reason="the public files are not here")


def summary_of(
    work, ranks=4, steps=200, transfer=lambda rank, step: 1, phase="forward", hidden=False, **more
):
    """`work` gives a rank's own milliseconds in a step, of which 50 are in backward."""
    processes = []
    for rank in range(ranks):
        rows = []
        for step in range(steps):
            own, longest = work(rank, step), max(work(other, step) for other in range(ranks))
            waits, moves = (longest - own) * MS, transfer(rank, step) * MS
            time = moves + (0 if hidden else waits)
            group = more.get("group", lambda rank: "0")(rank)
            rows.append(
                Row(
                    step,
                    "train",
                    step + 1,
                    own * MS + waits + moves,
                    phases_ns={"backward": 50 * MS, phase: (own - 50) * MS, "collective": waits + moves},
                    elements=own * more.get("by_size", 0),
                    collectives=[Sums(group, more.get("kind", "all_reduce"), 0, 1, 10**8, time, [time])],
                )
            )
        means = {key: sum(row.phases_ns[key] for row in rows) // steps // MS for key in rows[0].phases_ns}
        process = made_up(means, steps=steps, rank=rank, world_size=ranks, host=more.get("host", str)(rank))
        process.tables = Tables(rows)
        processes.append(process)
    return analysis.analyse(Run(processes))


def test_late_ranks_are_all_named_with_their_start_and_their_cost():
    summary = summary_of(lambda rank, step: 60 + 20 * (rank in (1, 3) and step >= 100))
    (found,) = summary.findings
    assert (found.kind, found.ranks, found.steps) == ("late_rank", [1, 3], (100, 199))
    assert found.title.startswith(
        "The others wait 20 ms a step for ranks 1 and 3, which spend 20 ms more in forward"
    )
    assert (found.share, summary.late_rank) == (pytest.approx(10 / 71, rel=0.02), 1)
    (figures,) = summary.collectives
    assert (figures.transfer_ns_per_step, figures.wait_ns_per_step) == (
        pytest.approx(MS),
        pytest.approx(5 * MS),
    )
    assert figures.bus_bytes_per_second == pytest.approx(1.5e11)


def test_a_delay_that_overlap_hides_gains_nothing():
    assert summary_of(lambda rank, step: 60 + 20 * (rank == 1), hidden=True).findings == []


@pytest.mark.parametrize(
    ("late", "more", "said"),
    [
        ((2, 3), {"kind": "send_recv"}, "heaviest stage"),
        ((2, 3), {"host": lambda rank: f"node{rank // 2}"}, "all the ranks of node1"),
        ((2,), {"kind": "send_recv"}, "for rank 2, which spends 20 ms more in forward."),
    ],
)
def test_a_stage_a_host_and_a_worker_are_told_apart(late, more, said):
    (found,) = summary_of(lambda rank, step: 60 + 20 * (rank in late), **more).findings
    assert said in found.title
    assert ("stage" in found.title) == (said == "heaviest stage")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(("more", "reason"), [({"by_size": 10}, "inputs"), ({"phase": "gc"}, "gc")])
def test_lateness_that_rotates_has_its_reason(ranks, more, reason):
    summary = summary_of(
        lambda rank, step: 51 + 40 * (rank == random.Random(step).randrange(ranks)), ranks, **more
    )
    found = summary.findings[0]
    assert (found.kind, found.subject, summary.late_rank) == ("imbalance", reason, None)
    assert found.share == pytest.approx(40 * (1 - 1 / ranks) / 92, rel=0.03)


def test_one_long_step_is_neither():
    assert summary_of(lambda rank, step: 60 + 5000 * ((rank, step) == (1, 7))).findings == []


def test_transfers_that_have_slowed_or_are_slower_than_their_like():
    (found,) = summary_of(lambda rank, step: 60, transfer=lambda rank, step: 5 + 20 * (step >= 120)).findings
    assert (found.kind, found.steps) == ("slow_network", (120, 199))
    pairs = {"group": lambda rank: str(rank // 2), "ranks": 6}
    (found,) = summary_of(
        lambda rank, step: 60, transfer=lambda rank, step: 5 + 20 * (rank > 3), **pairs
    ).findings
    assert (found.kind, found.ranks, "in like groups" in found.title) == ("slow_network", [4, 5], True)


def test_ranks_sample_the_same_steps_in_bounded_space():
    def picked(calls):
        sums = [Sums("0", "all_reduce", 2, calls, 8, calls, [1] * calls)]
        rows = (Row(number, "train", 1, 1, collectives=sums) for number in range(20_000))
        return [each.number for each in add_samples({}, rows)["train"].samples]

    few, many = picked(16), picked(1)
    assert 48 <= len(few) <= len(many) < 300
    assert set(few) <= set(many)
    assert (few[0] < 500, few[-1]) == (True, 19_999)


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
    assert found["advice"].startswith("Save every ")
    assert summary["lost_ns"]["repeated_steps"] == pytest.approx(20 * summary["steps"][0]["mean_ns"], rel=0.3)
    assert summary["work_per_second"]["samples"] <= 4 / 0.05 * 1.05
    assert sum(summary["run_ns"].values()) / 1e9 > last - first
    assert summary["goodput"] < 50 * 0.06 / (last - first)
