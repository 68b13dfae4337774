"""Stragglers and transfers, on made-up ranks."""

import random

import pytest
from support.made_up import MS, of_rows

from otelprof.analysis.summary import of_run as analysis
from otelprof.tables.collectives import Sums
from otelprof.tables.rows import Row
from otelprof.tables.run import Run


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
        processes.append(of_rows(rows, rank=rank, world_size=ranks, host=more.get("host", str)(rank)))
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


def test_a_spell_of_lateness_in_the_middle_of_a_long_run_has_its_ends():
    (found,) = summary_of(lambda rank, step: 60 + 20 * (rank == 1 and 2000 <= step < 3500), 2, 6000).findings
    assert (found.kind, found.steps) == ("late_rank", pytest.approx((2000, 3500), abs=64))
    assert found.share == pytest.approx(5 / 66, rel=0.05)


@pytest.mark.parametrize(
    ("ranks", "spells"), [(2, {0: (0, 99), 1: (100, 199)}), (4, {1: (20, 49), 2: (160, 189)})]
)
def test_ranks_that_are_late_at_different_times_are_different_findings(ranks, spells):
    def work(rank, step):
        first, last = spells.get(rank, (1, 0))
        return 60 + 50 * (first <= step <= last)

    found = summary_of(work, ranks).findings
    assert {each.ranks[0]: each.steps for each in found} == spells
    assert all(each.title.startswith("The others wait 50 ms a step") for each in found)
