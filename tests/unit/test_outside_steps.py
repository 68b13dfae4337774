"""The lines and the findings of the time outside steps, on made-up runs."""

import pytest
from support import account, made_up
from support.made_up import MS

from otelprof.tables.incidents import Incident
from otelprof.tables.run import Run
from otelprof.tables.run_lines import RunLine
from otelprof.tables.site import NO_SITE, Site

PREPARE = Site("/job/train.py", 5, "prepare")
HANDLE = Site("/job/serve.py", 8, "handle")
ACCEPT = Site("/job/serve.py", 20, "<module>")
IMPORTLIB = Site("<frozen importlib._bootstrap>", 1, "_find_and_load")
BARRIER = Site("/site-packages/torch/distributed/distributed_c10d.py", 1, "barrier")


def sampled(site, ms, activity="run", phase="other", gaps=0, library=NO_SITE):
    return RunLine(site, library, phase, activity, ms * MS, gaps)


def process_of(rows, lines, **fields):
    """Each part lasts as long as its lines. It has also taken 2 s to import torch."""
    lines = lines | {"start_up": [sampled(NO_SITE, 2000, "import"), *lines.get("start_up", [])]}
    run_ns = dict.fromkeys(("between_steps", "after_last_step"), 0)
    run_ns["steps"] = sum(row.wall_ns for row in rows if row.is_timed and row.name != "window")
    run_ns |= {part: sum(line.time_ns for line in own) for part, own in lines.items()}
    return made_up.of_rows(rows, run_ns=run_ns, run_lines=lines, **fields)


def trainer(*start_up, steps=50, **fields):
    first = made_up.step(0, {"other": sum(line.time_ns for line in start_up) / MS}, outcome="start_up")
    rows = [made_up.step(number, {"forward": 40, "backward": 60}) for number in range(1, steps + 1)]
    return process_of([first, *rows], {"start_up": list(start_up)}, **fields)


def server(*between, start_up=(), windows=(), **fields):
    rows = [made_up.step(number, {"forward": 20}, name="infer") for number in range(100)]
    return process_of([*rows, *windows], {"between_steps": list(between), "start_up": start_up}, **fields)


def summary_of(*processes):
    for process in processes:
        assert account.life_in_profile(process) == pytest.approx(1)
    return account.check(Run(processes))


def test_start_up_names_its_line_and_its_share_counts_start_up():
    summary = summary_of(trainer(sampled(PREPARE, 12_000), sampled(PREPARE, 1000, "import")))
    (finding,) = summary.findings
    assert (finding.kind, finding.site, finding.share) == ("start_up", PREPARE, pytest.approx(12 / 20))
    assert [(line.site, line.phase, line.ns // MS) for line in summary.run_lines["start_up"]] == [
        (PREPARE, "other", 13_000),
        (None, "import", 2000),
    ]


@pytest.mark.parametrize(
    "process",
    [
        trainer(sampled(PREPARE, 12_000, "import", library=IMPORTLIB)),
        trainer(sampled(PREPARE, 4000), sampled(ACCEPT, 8000, "import"), steps=5),
        trainer(sampled(PREPARE, 12_000), steps=2000),
        trainer(sampled(PREPARE, 12_000), finished=False),
        trainer(sampled(PREPARE, 20_000, phase="compile")),
        server(sampled(ACCEPT, 900, "wait", gaps=90), start_up=[sampled(ACCEPT, 60_000, "wait")]),
    ],
    ids=["imports", "mostly imports", "long run", "still running", "trial that compiles", "no client yet"],
)
def test_start_up_that_is_not_worth_an_edit_is_no_finding(process):
    assert not summary_of(process).findings


@pytest.mark.parametrize(("fetches", "says_to_skip"), [(1203, True), (1, False)])
def test_only_many_fetches_are_taken_for_a_resumed_job(fetches, says_to_skip):
    (finding,) = summary_of(
        trainer(sampled(PREPARE, 9000, "wait", "data"), start_up_fetches=fetches)
    ).findings
    assert ("about 1,200 batches" in finding.title, "sampler" in finding.advice) == (says_to_skip,) * 2


def test_start_up_blames_the_rank_that_the_others_wait_for():
    waiting = trainer(sampled(ACCEPT, 13_000, "wait", library=BARRIER), rank=0, world_size=2)
    (finding,) = summary_of(waiting, trainer(sampled(PREPARE, 12_000), rank=1, world_size=2)).findings
    assert (finding.ranks, finding.site) == ([1], PREPARE)


def test_a_death_in_start_up_says_where_the_time_went():
    death = Incident("died", "train", explanation="died in step 0")
    process = process_of([], {"start_up": [sampled(PREPARE, 9000)]}, incidents=[death], finished=False)
    (finding,) = summary_of(process).findings
    assert finding.title.endswith("start-up, after 11 s. 9.0 s of that went to train.py:5 in prepare.")


@pytest.mark.parametrize(("activity", "advice"), [("load", "once"), ("run", "faster"), ("blocked", "Cache")])
def test_work_between_steps_is_a_share_of_all_work_and_not_of_idle_time(activity, advice):
    lines = sampled(HANDLE, 6000, activity, gaps=99), sampled(ACCEPT, 500_000, "wait", gaps=99)
    summary = summary_of(server(*lines, request_times_ns=[(80 * MS, 99)]))
    (finding,) = summary.findings
    assert (finding.kind, finding.site, finding.share) == ("between_steps", HANDLE, pytest.approx(0.75))
    assert advice in finding.advice
    assert "a whole request 80 ms" in finding.title
    assert summary.request_ns["p50"] == 80 * MS


@pytest.mark.parametrize(
    "line",
    [
        sampled(HANDLE, 6000, "wait", gaps=99),
        sampled(HANDLE, 6000, "load", gaps=1),
        sampled(HANDLE, 300, gaps=30),
    ],
    ids=["waiting", "once", "little"],
)
def test_other_time_between_steps_is_no_finding(line):
    assert not summary_of(server(line)).findings


def test_windows_among_other_steps_are_divided_by_the_samples_of_their_parts():
    windows = [made_up.step(number, {"forward": 1000}, name="window") for number in range(5)]
    process = server(sampled(HANDLE, 4000, gaps=99), start_up=[sampled(PREPARE, 1000)], windows=windows)
    lines = summary_of(process).run_lines
    assert (lines["between_steps"][0].site, lines["between_steps"][0].ns) == (HANDLE, 4000 * MS)
    assert (lines["start_up"][1].site, lines["start_up"][1].ns) == (PREPARE, 1000 * MS)


def test_evaluation_names_the_function_around_the_model():
    score, layer = Site("/job/train.py", 30, "evaluate"), Site("/job/model.py", 3, "Net.forward")
    lines = [made_up.line(score, 900, "eval"), made_up.line(layer, 1100, "eval", in_model=True)]
    rows = [
        made_up.step(number, {"forward": 100, "eval": 2000}, lines=lines, evaluated_a_loader=True)
        if number % 10 == 9
        else made_up.step(number, {"forward": 100})
        for number in range(50)
    ]
    summary = account.check(Run([made_up.of_rows(rows)]))
    assert [(finding.subject, finding.site) for finding in summary.findings] == [("eval", score)]


@pytest.mark.parametrize(("finished", "kinds"), [(True, []), (False, ["stalled"])])
def test_silence_after_the_loop_is_a_stall_only_until_the_job_has_finished(finished, kinds):
    stall = Incident("stalled", "train", 100, 2 * 10**12, explanation="no activity", after_loop=True)
    summary = account.check(Run([made_up.made_up({"forward": 10}, [stall], finished=finished)]))
    assert [finding.kind for finding in summary.findings] == kinds


def test_rates_leave_out_start_up_and_warming_up():
    first = made_up.step(0, {"forward": 5100}, name="infer", outcome="warm_up", excess_ns=5000 * MS)
    rows = [first, *(made_up.step(number, {"forward": 100}, name="infer") for number in range(1, 10))]
    process = process_of(rows, {}, timed_work={"samples": 80})
    assert summary_of(process).work_per_second == {"samples": pytest.approx(80)}


@pytest.mark.parametrize(("running_ms", "shares"), [(2000, [0.75]), (100, [])])
def test_a_library_s_call_that_is_often_seen_running_is_work_throughout(running_ms, shares):
    library = Site("/site-packages/numpy/fromnumeric.py", 1, "sort")
    lines = (
        sampled(HANDLE, ms, activity, gaps=50, library=library)
        for ms, activity in ((running_ms, "run"), (6000 - running_ms, "wait"))
    )
    assert [finding.share for finding in summary_of(server(*lines)).findings] == pytest.approx(shares)


def test_a_stall_in_start_up_is_left_to_the_finding_that_explains_it():
    stall = Incident("stalled", "train", 0, 1, 70_000 * MS, explanation="no activity")
    summary = summary_of(trainer(sampled(PREPARE, 70_000), incidents=[stall]))
    assert [finding.kind for finding in summary.findings] == ["start_up"]


@pytest.mark.parametrize(("activity", "kinds"), [("native", []), ("run", ["between_steps"])])
def test_a_call_that_may_wait_for_an_untimed_gpu_is_no_work(activity, kinds):
    summary = summary_of(server(sampled(HANDLE, 6000, activity, gaps=99), device_name="H100"))
    assert [finding.kind for finding in summary.findings] == kinds
