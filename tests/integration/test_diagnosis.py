"""Real faults in real jobs. `native/tests/diagnose_test.cpp` tests the judgement on a made-up clock.

A noisy machine may add slow steps of its own, so these tests look only at the steps that they spoil.
"""

import gc
import inspect
import json
import re
import threading
import time

import pytest
import torch
from support.jobs import eventually, free_port, scrape, targets, torchrun, total
from support.models import Training
from support.spans import steps_in
from support.timers import waited_for_a_core
from torch.profiler import record_function
from torch.utils.data import DataLoader


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        time.sleep(0.6 * (index == 4 * 60))
        return torch.ones(8)


@pytest.mark.parametrize("level", ["auto", "ops"])
@pytest.mark.slow
def test_each_fault_in_400_steps_gets_its_cause(record, capfd, level):
    torch._dynamo.reset()
    training = Training()
    scale = torch.compile(lambda x: x * 2, backend=lambda graph, _: time.sleep(0.5) or graph, dynamic=False)
    large = torch.ones(3000, 3000)
    litter = [[] for _ in range(3_000_000)]
    waited = []
    with record(keep="auto", level=level) as run:
        for number, batch in enumerate(DataLoader(Samples(), batch_size=4)):
            if number == 120:
                gc.collect()
            if number == 180:
                large @ large
            if number == 300:
                time.sleep(0.6)
                line = inspect.currentframe().f_lineno - 1
            training.step(scale(batch[:3] if number == 240 else batch))
            waited.append(waited_for_a_core())
    del litter
    slow = {step.number: step for step in run.steps if step["otelprof.step.keep_reason"] == "slow"}
    for number, cause in {60: "data", 120: "gc", 180: "op", 240: "compile", 300: "code"}.items():
        # On a busy machine, a step that computes may really have spent most of its time waiting for a core.
        was_starved = waited[number] - waited[number - 1] > 0.7 * slow[number].duration
        assert slow[number]["otelprof.step.cause"] in ({cause, "cpu"} if was_starved else {cause}), number
    if slow[240]["otelprof.step.cause"] == "compile":
        assert "size mismatch" in slow[240]["otelprof.step.explanation"]
    assert f"test_diagnosis.py:{line}" in slow[300]["otelprof.step.explanation"]
    assert f"line {line}" in slow[300]["code.stacktrace"]
    assert [span.name.split()[0] for span in slow[300].walk() if span.kind == "python"] == [
        f"test_diagnosis.py:{line}"
    ]
    assert run.summary["compilations"] == 2
    explanation = slow[60]["otelprof.step.explanation"]
    said = capfd.readouterr().err
    assert f"step 60 was slow (data): {explanation}. Trace {slow[60].proto.trace_id.hex()}" in said


def test_a_slow_step_is_counted_and_is_its_buckets_exemplar(record):
    training = Training()
    with record(keep="auto", level="ops", max_spans=2000) as run:
        for _, batch in zip(range(64), DataLoader(Samples(), batch_size=4), strict=False):
            training.step(batch)
        (address,) = targets(run.folder)
        slow = eventually(
            lambda: [s.exemplar for s in scrape(address) if s.exemplar and s.exemplar.value > 0.6]
        )
        assert total(scrape(address), "otelprof_slow_steps_total", cause="data") >= 1
        assert total(scrape(address), "otelprof_overhead_seconds_total") > 0
    (step,) = (step for step in run.steps if step.number == 60)
    # The cause is on the first screen.
    assert len(list(step.walk())) < 25 < sum(span.get("otelprof.folded.spans", 0) for span in step.walk())
    assert step.proto.trace_id.hex() in [exemplar.labels["trace_id"] for exemplar in slow]


@pytest.mark.usefixtures("no_garbage_collection")
def test_a_stalled_step_is_exported_while_it_is_stuck(record):
    training, release = Training(), threading.Event()

    def stuck_here():
        training.run(2)
        with record_function("outer"), record_function("lock"):
            release.wait()

    def stalled():
        return [step for step in steps_in(run.folder) if step.find("lock")]

    with record(stall_after="300ms") as run:
        thread = threading.Thread(target=stuck_here)
        thread.start()
        try:
            step = eventually(stalled)[0]
        finally:
            release.set()
            thread.join()
    assert (step["otelprof.step.keep_reason"], step["error.type"], step.proto.status.code) == (
        "stalled",
        "stalled",
        2,
    )
    assert step["otelprof.step.open_ranges"] == ["outer", "lock"]
    assert "in stuck_here" in step["otelprof.step.explanation"]
    assert "Thread MainThread" in step["code.stacktrace"]
    assert run.summary["stalls"] >= 1


def stacks_of_stalls(record, count, meanwhile):
    """Stalls a thread's steps until that many are reported, while the main thread calls `meanwhile`."""
    training, done = Training(), threading.Event()

    def stacks():
        return [
            step["code.stacktrace"] for step in steps_in(run.folder) if step.get("error.type") == "stalled"
        ]

    def stall():
        try:
            for _ in range(count):
                training.run(1)
                time.sleep(0.12)
            eventually(stacks)
        finally:
            done.set()

    with record(stall_after="50ms") as run:
        thread = threading.Thread(target=stall)
        thread.start()
        while not done.is_set():
            meanwhile()
        thread.join()
    return [text for text in stacks() if "in stall\n" in text.split("\n\n")[0]]


@pytest.mark.slow
def test_a_stall_has_the_whole_stack_of_a_thread_that_keeps_running(record):
    def busy():
        re.purge()
        re.compile(r"(a|b)*[c-d]+(?:x|y)")
        json.dumps({"a": [1, {"b": 2}]}, indent=1)

    stacks = stacks_of_stalls(record, 20, busy)
    assert all("Thread MainThread" in text for text in stacks)
    # With no second try, fewer than half are whole.
    assert sum("in stacks_of_stalls" in text for text in stacks) >= 0.8 * len(stacks) > 0


def test_a_stall_among_many_threads_has_the_main_one_and_counts_the_rest(record):
    release = threading.Event()
    idle = [threading.Thread(target=release.wait) for _ in range(40)]
    for thread in idle:
        thread.start()
    try:
        text = stacks_of_stalls(record, 2, lambda: time.sleep(0.05))[0]
    finally:
        release.set()
        for thread in idle:
            thread.join()
    assert text.split("\n\n")[1].startswith("Thread MainThread")
    assert int(re.search(r"Newer threads that are left out: (\d+)", text)[1]) >= 8


@pytest.mark.parametrize(
    "launch",
    ["work()", "torch.multiprocessing.start_processes(work, start_method='fork')"],
    ids=["main", "child"],
)
def test_the_step_in_which_a_job_dies_is_exported(job, launch):
    body = f"""
        def work(rank=0):
            train([torch.ones(4)] * 6 + [torch.ones(5)])

        {launch}
        """
    job.python(body, status=1)
    failed = job.steps[-1]
    assert (failed.number, failed["error.type"], failed["otelprof.step.keep_reason"]) == (
        6,
        "RuntimeError",
        "error",
    )
    assert "in work" in failed.proto.events[0].attributes[2].value.string_value
    assert job.run("otelprof", "summary", OTELPROF=None).stdout.startswith(
        "Step 6 failed: RuntimeError: mat1"
    )


def test_an_exception_inside_the_optimizer_fails_that_step(record):
    training = Training()
    recording = record()
    with pytest.raises(ZeroDivisionError), recording as run:  # noqa: PT012
        training.step()
        training.optimizer.step(lambda: 1 / 0)
    assert [(step.number, step.get("error.type")) for step in run.steps] == [
        (0, None),
        (1, "ZeroDivisionError"),
    ]


TWO_RANKS = """
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            if index == 30 and torch.distributed.get_rank() == 1:
                {delay}
            return torch.ones(4)

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    train(torch.utils.data.DataLoader(Data()), model)
    torch.distributed.destroy_process_group()
    """


@pytest.mark.long
def test_the_summary_names_the_rank_that_others_wait_for(job):
    job.run(*torchrun(), job.script(TWO_RANKS.format(delay="time.sleep(2)")))
    causes = {
        step.resource["pytorch.rank"]: step["otelprof.step.cause"] for step in job.steps if step.number == 30
    }
    assert causes == {0: "collective", 1: "data"}
    assert json.loads(job.run("otelprof", "summary", "--json", OTELPROF=None).stdout)["late_rank"] == 1
    assert job.run("otelprof", "summary", OTELPROF=None).stdout.startswith("Step 30 was slow on rank 1")
    assert "rank 1 is the late one" in job.stdout


def test_a_rank_stuck_in_a_collective_names_it(job):
    script = job.script(TWO_RANKS.format(delay="list(until('end'))"))
    launcher = job.start(
        *torchrun(), script, OTELPROF_STALL_AFTER="1s", OTEL_EXPORTER_PROMETHEUS_PORT=free_port(2)
    )

    def stalled():
        return [step for step in job.steps if step.number == 30 and step.resource["pytorch.rank"] == 0]

    (step,) = eventually(stalled)
    job.touch("end")
    job.finish(launcher)
    assert step["otelprof.step.last_collective"] == "gloo:all_reduce"
    assert step["otelprof.step.open_ranges"] == ["backward", "gloo:all_reduce"]
