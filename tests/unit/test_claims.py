"""One measure and one order for all findings, on made-up runs."""

import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from otelprof.analysis.finding import Found
from support.made_up import MS, made_up, slow_step

from otelprof.analysis.summary import of_run as analysis
from otelprof.tables.incidents import Incident
from otelprof.tables.rows import Line
from otelprof.tables.run import Run

PLACES = ["data", "gc", "other", "collective", "forward"]


@some.composite
def processes(draw):
    world_size, times = draw(some.integers(1, 4)), some.integers(0, 200)

    def process(rank):
        phases = draw(some.fixed_dictionaries(dict.fromkeys(PLACES, times)))
        slow = draw(
            some.lists(
                some.tuples(
                    some.integers(1, 99), times, some.sampled_from(["code", "data", "cpu", "collective"])
                ),
                max_size=4,
            )
        )
        changes = draw(
            some.lists(
                some.tuples(
                    some.sampled_from(["regression", "periodic", "host"]),
                    some.sampled_from(PLACES),
                    some.floats(0, 1),
                ),
                max_size=3,
            )
        )
        return made_up(
            phases,
            [slow_step(number, 100 * lost, cause) for number, lost, cause in slow],
            rank=rank,
            world_size=world_size,
            lines=[Line("/job/a.py:1 in log", "", "", "other", False, 100 * MS * phases["other"])],
            host_waits_ns={"core": draw(times) * 100 * MS},
            history_findings=[
                Found(kind=kind, title="", advice="", share=share, steps=(50, 99), subject=place, place=place)
                for kind, place, share in changes
            ],
        )

    return [process(rank) for rank in range(world_size)]


@settings(max_examples=150, deadline=None, database=None)
@given(processes(), some.randoms())
@pytest.mark.slow
def test_shares_never_exceed_the_run_and_the_order_of_ranks_changes_nothing(ranks, chooser):
    summary = analysis.analyse(Run(ranks))
    shares = [each.share for each in summary.findings if each.share is not None]
    assert min(shares, default=0) >= 0
    assert sum(shares) <= 1 + 1e-9
    assert msgspec.to_builtins(
        analysis.analyse(Run(chooser.sample(ranks, len(ranks))))
    ) == msgspec.to_builtins(summary)


def findings(*ranks):
    return analysis.analyse(Run(ranks)).findings


def test_a_stall_that_passed_costs_its_time_and_hides_no_hang():
    stall = Incident("stalled", "train", 5, 5, 2000 * MS, explanation="no activity")
    own = {"phases": {"data": 660, "forward": 340}, "incidents": [stall, slow_step(5, 3000, "code")]}
    first, second = findings(made_up(**own))
    assert (first.kind, second.kind, second.share) == ("input_bound", "stalled", pytest.approx(3 / 103))
    own["incidents"].append(Incident("stalled", "train", 100, 10**15, explanation="no activity"))
    first, *_ = findings(made_up(**own))
    assert (first.kind, first.steps, first.share) == ("stalled", (100, 100), None)


@pytest.mark.parametrize("lost_ns", [{"code": 24_970 * MS}, {}], ids=["format 3", "format 2"])
def test_the_cost_of_slow_steps_is_not_extrapolated(lost_ns):
    process = made_up({"forward": 1000}, [slow_step(1, 10_000, "code"), slow_step(2, 30, "code")])
    process.steps["train"].slow, process.steps["train"].lost_ns = {"code": 500}, lost_ns
    assert findings(process)[0].title.endswith("It is the worst of 500 with this cause, which lost 25 s.")


def test_a_rank_that_would_only_wait_longer_gains_nothing():
    logs = [Line("/job/a.py:1 in log", "", "", "other", False, 3000 * MS)]
    early = made_up({"other": 30, "forward": 20, "collective": 50}, rank=0, world_size=2, lines=logs)
    late = made_up({"forward": 99, "collective": 1}, rank=1, world_size=2)
    assert [(each.kind, each.ranks) for each in findings(early, late)] == [("late_rank", [1])]


def test_a_busy_host_takes_its_part_of_a_launch_bound_job_and_does_not_hide_the_rest():
    process = made_up({"forward": 100}, host_waits_ns={"core": 6000 * MS})
    usual = process.steps["train"].usual
    usual.timed_device, usual.paced_by_device, usual.host_bound_ns = "cuda:0", usual.steps, usual.phases_ns
    shares = {each.kind: each.share for each in findings(process)}
    assert shares == pytest.approx({"host": 0.6, "gpu_idle": 0.4})


def test_what_would_end_the_run_is_ranked_by_how_soon_and_gets_no_share():
    hours = random.Random(0).sample([1, 20, 5000], 3)
    leaks = [
        Found(kind="memory_growth", title="", advice="", subject=str(each), ends_run_in_ns=each * 3.6e12)
        for each in hours
    ]
    found = findings(made_up({"data": 60, "forward": 40}, history_findings=leaks))
    assert [(each.subject, each.share) for each in found] == [
        ("1", None),
        ("20", None),
        ("data", 0.6),
        ("5000", None),
    ]


def test_functions_of_one_name_in_different_files_and_classes_are_told_apart():
    sites = [
        "/a/model.py:1 in Block.forward",
        "/b/model.py:1 in Block.forward",
        "/a/model.py:9 in Head.forward",
    ]
    lines = [Line(site, "", "", "forward", True, MS) for site in sites]
    functions = analysis.analyse(Run([made_up({"forward": 5}, lines=lines)])).steps[0].functions
    assert [each.site for each in functions] == [sites[0][1:], sites[1][1:], "model.py:9 in Head.forward"]
