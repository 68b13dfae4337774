"""One measure and one order for all findings, on made-up runs."""

import pytest
from support.made_up import LOG, MS, line, made_up, of_rows, slow_step, step

from otelprof.analysis.claims.allocator import allocate
from otelprof.analysis.claims.candidate import OWN, Candidate, Claim, Selection
from otelprof.analysis.summary import of_run
from otelprof.tables.devices import Device, DeviceWaits, HostCost
from otelprof.tables.incidents import Incident
from otelprof.tables.run import Run
from otelprof.tables.site import NO_SITE, Site


def findings(*ranks):
    return of_run.analyse(Run(ranks)).findings


def shares_of(*claims):
    """Each claim has milliseconds and a selection, in 100 steps of 40 ms forward and 60 ms in `log`."""
    run = Run([made_up({"forward": 40, "other": 60}, of_each_step={"lines": [line(LOG, 60)]})])
    candidates = [
        Candidate(kind=str(at), title="", advice="", claims=[Claim(Selection(**rows), ms * MS)])
        for at, (ms, rows) in enumerate(claims)
    ]
    shares = {each.kind: each.share for each in allocate(candidates, run)}
    assert shares == {each.kind: each.share for each in allocate(candidates[::-1], run)}
    return [shares.get(str(at)) for at in range(len(claims))]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"phases": ("forward",)}, {"phases": ("other",)}),
        ({"steps": (0, 49)}, {"steps": (50, 99)}),
        ({"function": LOG.whole_function}, {"function": Site("/job/a.py", 0, "f")}),
        ({"function": LOG.whole_function}, {"phases": ("forward",), "function": Site("/job/a.py", 0, "f")}),
        ({"part": ("host", "core")}, {"part": OWN}),
        ({"ranks": (0,)}, {"ranks": (1,)}),
        ({"outcome": ""}, {"outcome": "gc"}),
    ],
)
def test_claims_on_different_time_leave_each_other_alone(one, other):
    assert shares_of((2000, one), (1500, other)) == pytest.approx([0.2, 0.15])


def test_the_narrower_claim_keeps_what_both_want():
    narrow, wide = {"phases": ("other",), "steps": (0, 24)}, {"phases": ("other",)}
    assert shares_of((1500, narrow), (6000, wide)) == pytest.approx([0.15, 0.45])


def test_a_claim_that_loses_most_of_its_time_is_dropped():
    assert shares_of((5000, {"function": LOG.whole_function}), (6000, {"phases": ("other",)})) == [0.5, None]


def test_a_change_at_a_line_is_not_also_hot_code():
    def row(number):
        slower = 30 * (number >= 60)
        return step(number, {"forward": 30, "other": slower}, lines=[line(LOG, slower)], cpu_ns=30 * MS)

    (found,) = findings(of_rows(map(row, range(120))))
    assert (found.kind, found.share) == ("regression", pytest.approx(1 / 3))


def test_a_stall_that_passed_costs_its_time_and_hides_no_hang():
    stall = Incident("stalled", "train", 5, 5, 2000 * MS, explanation="no activity")
    own = {"phases": {"data": 660, "forward": 340}, "incidents": [stall, slow_step(5, 3000, "code")]}
    first, second = findings(made_up(**own))
    assert (first.kind, second.kind, second.share) == ("input_bound", "stalled", pytest.approx(3 / 103))
    own["incidents"].append(Incident("stalled", "train", 100, 10**15, explanation="no activity"))
    first, *_ = findings(made_up(**own))
    assert (first.kind, first.steps, first.share) == ("stalled", (100, 100), None)


def test_the_cost_of_slow_steps_is_not_extrapolated():
    slow = [slow_step(1, 10_000, "code"), *(slow_step(number, 30, "code") for number in range(2, 501))]
    process = made_up({"forward": 1000}, slow, steps=600)
    del process.incidents[2:]
    assert findings(process)[0].title.endswith("It is the worst of 500 with this cause, which lost 25 s.")


def test_a_rank_that_would_only_wait_longer_gains_nothing():
    logs = {"lines": [line(LOG, 30)]}
    early = made_up({"other": 30, "forward": 20, "collective": 50}, rank=0, world_size=2, of_each_step=logs)
    late = made_up({"forward": 99, "collective": 1}, rank=1, world_size=2)
    assert [(each.kind, each.ranks) for each in findings(early, late)] == [("late_rank", [1])]


def test_a_fault_that_every_rank_has_counts_once():
    ranks = [
        made_up({"data": 40, "forward": 55, "collective": 5}, rank=rank, world_size=3) for rank in range(3)
    ]
    assert [(each.kind, each.share) for each in findings(*ranks)] == [("input_bound", pytest.approx(0.4))]


def idle_device(share, cost=("python", "", "", NO_SITE)):
    time = 100 * 100 * MS
    gaps = [HostCost(*cost, 100, round(share * time), 0)]
    return Device(
        round((1 - share) * time),
        time,
        waits=DeviceWaits(100, time, round((1 - share) * time), 0, gaps, [], [], []),
    )


def test_shares_do_not_add_up_across_devices():
    process = made_up({"forward": 100}, devices={"cuda:0": idle_device(0.3), "cuda:1": idle_device(0.4)})
    assert [(each.kind, each.share) for each in findings(process)] == [("gpu_idle", pytest.approx(0.4))]


def test_a_late_rank_and_the_gpus_that_idle_for_it_are_one_finding():
    idle = {"world_size": 2, "devices": {"cuda:0": idle_device(0.5)}}
    waiting = made_up({"forward": 49, "collective": 51}, rank=0, **idle)
    late = made_up({"forward": 49, "other": 50, "collective": 1}, rank=1, **idle)
    assert [(each.kind, each.share) for each in findings(waiting, late)] == [
        ("late_rank", pytest.approx(0.5))
    ]


def test_a_busy_host_takes_its_part_of_a_launch_bound_job_and_does_not_hide_the_rest():
    idle = {"timed_device": "cuda:0", "paced_steps": 1, "device_idle_ns": {"forward": 100 * MS}}
    found = findings(made_up({"forward": 100}, of_each_step=idle | {"waits_ns": {"core": 60 * MS}}))
    assert {each.kind: each.share for each in found} == pytest.approx({"host": 0.6, "gpu_idle": 0.4})
    assert found[1].title.endswith("With the other findings mended, this one would save 40% of the run.")


def test_what_would_end_the_run_is_ranked_by_how_soon_and_gets_no_share():
    leaks = [
        Candidate(
            kind="", title="", advice="", subject=str(hours), ends_run_in_ns=hours * 3.6e12, is_minor=True
        )
        for hours in (20, 5000, 1)
    ]
    data = Candidate(kind="", title="", advice="", subject="data", claims=[Claim(Selection(), 6000 * MS)])
    found = allocate([*leaks, data], Run([made_up({"data": 60, "forward": 40})]))
    assert [(each.subject, each.share) for each in found] == [
        ("1", None),
        ("20", None),
        ("data", 0.6),
        ("5000", None),
    ]


def test_functions_of_one_name_in_different_files_and_classes_are_told_apart():
    sites = [
        Site("/a/model.py", 1, "Block.forward"),
        Site("/b/model.py", 1, "Block.forward"),
        Site("/a/model.py", 9, "Head.forward"),
    ]
    lines = [line(site, 1, "forward", in_model=True) for site in sites]
    (steps,) = of_run.analyse(Run([made_up({"forward": 5}, of_each_step={"lines": lines})])).steps
    assert [each.site for each in steps.functions] == [
        "a/model.py:1 in Block.forward",
        "b/model.py:1 in Block.forward",
        "model.py:9 in Head.forward",
    ]


def test_two_changes_in_one_place_each_keep_their_share():
    rows = (step(at, {"forward": 100, "data": 1 + 30 * (at >= 60) + 60 * (at >= 130)}) for at in range(200))
    found = [each for each in findings(of_rows(rows)) if each.kind == "regression"]
    whole = 200 * 101 + 140 * 30 + 70 * 60
    assert {each.steps[0]: each.share for each in found} == pytest.approx(
        {60: 4200 / whole, 130: 4200 / whole}
    )


def test_a_change_that_has_partly_passed_claims_what_it_cost():
    rows = (
        step(at, {"forward": 100, "gc": 1 + 20 * (at >= 60) + 80 * (60 <= at < 150)}) for at in range(200)
    )
    assert findings(of_rows(rows))[0].share == pytest.approx(10_000 / 30_200)


def test_functions_of_one_name_in_different_folders_are_different_findings():
    lines = [line(Site(f"/{folder}/utils.py", 1, "f"), 30) for folder in "ab"]
    found = findings(made_up({"forward": 40, "other": 60}, of_each_step={"lines": lines}))
    assert [(each.kind, each.share) for each in found] == [("hot_code", pytest.approx(0.3))] * 2
