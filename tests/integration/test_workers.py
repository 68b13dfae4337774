"""Pools and short-lived children, which share their parent's exporter."""

import copy

import msgspec
import pytest
from support.jobs import eventually, exporters
from support.receivers import HttpReceiver

from otelprof.daemon.merging import merged
from otelprof.runtime.lifecycle import THIS_PROCESS

TASKS = """
import multiprocessing
model = torch.nn.Linear(4, 4)
def infer(_=None):
    with torch.no_grad():
        model(torch.ones(4))
def fit(steps):
    train(time.sleep(0.01) for _ in range(steps))
def in_a_child(task, method="fork"):
    child = multiprocessing.get_context(method).Process(target=task)
    child.start()
    child.join()
"""


def count(job, name):
    return sum(each["steps"][name]["steps"] for each in job.processes if name in each["steps"])


@pytest.mark.parametrize(("method", "tasks"), [("fork", 40), ("forkserver", 5)])
def test_short_lived_children_share_one_summary_and_lose_nothing(method, tasks, job):
    body = f"""
if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch"])
    for _ in range({tasks}):
        in_a_child(infer, {method!r})
"""
    job.python(TASKS + body, OTELPROF_KEEP="all")
    if method == "forkserver":
        eventually(lambda: not exporters(job.folder))
    (shared,) = job.processes
    assert (shared["processes"], count(job, "infer"), shared["finished"]) == (tasks, tasks, True)
    assert sum(step.name == "infer" for step in job.steps) == tasks
    kinds = sorted(file.suffix for file in job.out.glob("*/*") if file.is_file())
    assert kinds == [".json", ".jsonl", ".recorded", ".rollup", ".rows"]
    eventually(lambda: not exporters(job.folder), 10)


def test_their_metrics_are_pushed_as_those_of_one_process(job):
    with HttpReceiver() as receiver:
        job.python(
            TASKS + "for _ in range(7): in_a_child(infer)", OTEL_METRICS_EXPORTER="otlp", **receiver.variables
        )
    metrics = {each.name: each for each in receiver.metrics[-1].resource_metrics[0].scope_metrics[0].metrics}
    assert sum(point.count for point in metrics["otelprof_step_duration_seconds"].histogram.data_points) == 7


def test_a_short_lived_child_that_crashes_is_reported_by_itself(job):
    body = """
def crash():
    infer()
    while "otelprof-export" not in os.popen("cat /proc/[0-9]*/comm").read():
        time.sleep(0.05)
    time.sleep(0.5)
    os.abort()
in_a_child(infer), in_a_child(crash), in_a_child(infer)
"""
    job.python(TASKS + body)
    assert sorted((each["processes"], each["finished"]) for each in job.processes) == [(1, False), (2, True)]
    assert "SIGABRT" in job.summary["verdict"]


def test_a_pool_has_one_exporter_and_each_worker_its_own_summary(job):
    body = """
def work(_):
    for _ in until("end"):
        infer()
with multiprocessing.get_context("fork").Pool(6) as pool:
    pool.map(work, range(6), chunksize=1)
"""
    process = job.start("python", job.script(TASKS + body))
    eventually(lambda: len(list(job.out.glob("*/*.summary.json"))) == 6)
    assert len(exporters(job.folder)) == 1
    job.touch("end")
    job.finish(process)
    assert [each["finished"] for each in job.processes] == [True] * 6


@pytest.mark.parametrize("steps", [2, 150], ids=["at once", "after a while"])
@pytest.mark.parametrize("pause", [0, 0.5], ids=["leaving", "idle"])
@pytest.mark.long
def test_a_pool_that_succeeds_has_all_its_steps_and_no_death(steps, pause, job):
    body = f"""
with multiprocessing.get_context("fork").Pool(3) as pool:
    pool.map(fit, [{steps}] * 3, chunksize=1)
    time.sleep({pause})
"""
    job.python(TASKS + body)
    assert (count(job, "train"), job.summary["finished"]) == (3 * steps, True)
    assert "died" not in job.stderr


def test_a_worker_that_is_ended_in_a_task_has_died(job):
    body = """
import glob
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(fit, [2])
    pool.apply_async(fit, [10**6])
    while not glob.glob("out/*/*.summary.json"):
        time.sleep(0.05)
"""
    assert job.python(TASKS + body).summary["verdict"].startswith("The process died in step")


def test_a_worker_that_waits_for_a_task_has_not_stalled_and_still_obeys_sigterm(job):
    body = """
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(fit, [5])
    time.sleep(2)
    (worker,) = multiprocessing.active_children()
    # Another worker would wait for good, and hold the job's pipes.
    type(pool)._repopulate_pool_static = staticmethod(lambda *_: None)
    worker.terminate()
    # The pool's own thread may be the one that reaps it.
    while worker.exitcode is None:
        time.sleep(0.01)
    print(worker.exitcode, flush=True)
    # The worker has taken a lock of the pool's with it.
    os._exit(0)
"""
    job.python(TASKS + body, OTELPROF_STALL_AFTER="1s")
    assert (job.stdout, job.processes[0]["stalls"], job.summary["finished"]) == ("-15\n", 0, True)


def test_each_workers_lines_go_to_its_own_stderr(job):
    body = """
def work(name):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), 2)
    fit(120)
    raise KeyError(name)
children = [multiprocessing.get_context("fork").Process(target=work, args=[name]) for name in "ab"]
[child.start() for child in children], [child.join() for child in children]
"""
    job.python(TASKS + body)
    for name, other in ("ab", "ba"):
        said = (job.folder / name).read_text()
        assert (f"failed: KeyError: '{name}'" in said, f"'{other}'" in said) == (True, False)
    assert job.said == []


def test_merged_totals_add_up_and_stay_bounded(record):
    from support.models import Training

    with record(level="deep"):
        Training().run(4)
    one = THIS_PROCESS.last_recorded.report().totals
    before, all = copy.deepcopy(one), one
    for number in range(299):
        all = merged(
            all, msgspec.structs.replace(one, steps={**one.steps, f"own {number}": one.steps["train"]})
        )
    assert one == before
    assert (all.processes, len(all.steps), sum(each.steps for each in all.steps.values())) == (
        300,
        33,
        599 * 4,
    )
    train = all.steps["train"]
    assert (sum(train.buckets), sum(count for _, count in train.times_ns)) == (900, 900)
    assert train.ops["aten::addmm"].calls == 300 * one.steps["train"].ops["aten::addmm"].calls
    assert (train.memory, len(train.peaks) <= 128) == (one.steps["train"].memory, True)
    assert sum(each.has_label for each in all.steps.values()) == 7
