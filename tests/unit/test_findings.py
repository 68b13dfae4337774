"""Findings, from made-up histories and summaries."""

import random
import re

import pytest
from support.made_up import LOG, line, made_up, of_rows

from otelprof.analysis.detectors import change as changes
from otelprof.analysis.detectors import memory_growth, periodic
from otelprof.analysis.summary import of_run as analysis
from otelprof.tables.devices import DeviceMemory
from otelprof.tables.incidents import Incident, OpenStep
from otelprof.tables.memory import Kept
from otelprof.tables.rows import Row
from otelprof.tables.run import Run
from otelprof.tables.site import Site

MS, MIB = 10**6, 2**20


def found_in(steps, change=lambda number: {}, **known):
    """Steps of 50 ms with 3 % of noise. `change` gives a step's extra time by phase, and other fields."""
    rows, noise, now = [], random.Random(0), 0
    for number in range(1, steps):
        fields = dict(change(number))
        speed = noise.gauss(1, 0.03) * fields.pop("slowdown", 1)
        usual = {"data": 2, "forward": 16, "backward": 26, "optimizer": 5, "other": 1}
        extra = {phase: round(fields.pop(phase, 0) * MS) for phase in usual}
        phases = {phase: round(time * MS * speed) + extra[phase] for phase, time in usual.items()}
        time = sum(phases.values())
        now += time
        lines = [line(LOG, extra["other"] / MS)]
        fields = {"resident_bytes": 500 * MIB, "elements": 100, "cpu_ns": time, **fields}
        number = fields.pop("number", number)
        rows.append(
            Row(number, fields.pop("name", "train"), now, time, phases_ns=phases, lines=lines, **fields)
        )
    process = of_rows(rows, **known)
    found = [each for detector in (changes, periodic, memory_growth) for each in detector.find(process)]
    for each in found:
        each.share = each.claimed_ns / process.time_ns
    return found


@pytest.mark.parametrize(("steps", "onset"), [(100, 60), (1500, 1003), (40_000, 39_901)])
def test_a_change_of_a_tenth_is_found_with_its_step_and_line(steps, onset):
    (finding,) = found_in(steps, lambda number: {"other": 5 * (number >= onset)})
    assert finding.kind == "regression"
    assert finding.steps[0] == pytest.approx(onset, abs=3)
    assert "outside the model, at train.py:9 in log" in finding.title
    assert finding.share == pytest.approx(0.1 * (steps - onset) / steps, rel=0.25)


@pytest.mark.parametrize("since", [0, 300])
def test_a_creep_is_drift(since):
    (finding,) = found_in(600, lambda number: {"data": max(number - since, 0) / 30})
    assert (finding.kind, finding.subject) == ("drift", "data")


def test_new_work_is_found_though_the_core_slowed_too():
    (finding,) = found_in(
        300, lambda number: {"other": 7 * (number >= 200), "slowdown": 1 + 0.4 * (number > 150)}
    )
    assert (finding.steps[0], finding.subject) == (200, "train.py in log")


def test_a_busy_host_neither_hides_a_drift_nor_is_blamed_for_it():
    def crowded(number):
        own = 50 * MS + number * MS // 2
        return {"slowdown": 3, "backward": 1.5 * number, "waits_ns": {"core": 2 * own}, "cpu_ns": own}

    assert [(each.kind, each.subject) for each in found_in(200, crowded) if each.kind != "host"] == [
        ("drift", "backward")
    ]


def test_layers_that_are_unfrozen_are_no_slower_core():
    (finding,) = found_in(300, lambda number: {"backward": 15, "optimizer": 8} if number >= 150 else {})
    assert (finding.steps[0], finding.subject) == (150, "backward")


def test_a_ninth_step_name_gets_findings():
    (finding,) = found_in(
        900, lambda number: {"name": f"n{number % 9}", "data": 30 * (number % 9 == 0 and number > 450)}
    )
    assert finding.title.startswith("n0 steps slowed")


def test_a_title_gives_the_times_on_the_chart_however_busy_the_host_was():
    def busy(number):
        return {"slowdown": 10, "other": 100 * (number >= 100), "waits_ns": {"core": 480 * MS}}

    (finding,) = found_in(200, busy)
    assert [int(ms) for ms in re.findall(r"(\d+) ms", finding.title)] == pytest.approx(
        [500, 600, 100], rel=0.02
    )


def test_a_change_that_the_host_explains_is_the_hosts():
    (finding,) = found_in(
        200, lambda number: {"slowdown": 2, "waits_ns": {"quota": 50 * MS}} if number > 90 else {}
    )
    assert (finding.kind, finding.subject) == ("host", "quota")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda number: {"other": 40 * (number % 7 == 3)}, "One step in 7 takes"),
        (lambda number: {"other": 20 * (number % 2)}, "One step in 2 takes"),
        (lambda number: {"other": 200 * (number % 50 == 0 or number == 123)}, "One step in 50 takes"),
        (lambda number: {"other": 400 * (number in (31, 70, 111, 151, 190, 231, 271))}, "Every 2.4 s"),
        (
            lambda number: {"data": 500, "epoch_workers": 4} if number in (90, 200) else {},
            "starts its workers again",
        ),
    ],
)
def test_costs_that_recur(change, words):
    (finding,) = found_in(300, change)
    assert finding.kind == "periodic"
    assert words in finding.title


@pytest.mark.parametrize("figure", ["resident_bytes", "device_bytes"])
def test_a_leak_has_its_rate_its_line_and_the_time_left(figure):
    def leak(number):
        return {
            figure: (1000 + number) * MIB,
            "kept": Kept(Site("train.py", 4, "main"), MIB) if number == 2 else None,
        }

    (finding,) = found_in(
        201, leak, free_host_bytes=400 * MIB, device_memory={"cuda:0": DeviceMemory(0, 0, 0, 1600 * MIB)}
    )
    assert "grows by 1.0 MiB a step" in finding.title
    assert finding.title.endswith("will be full in about 20 s: tensors from train.py:4 in main are kept.")


@pytest.mark.parametrize("figure", ["resident_bytes", "device_bytes"])
def test_a_leak_that_is_freed_as_the_job_ends_gives_the_size_that_it_reached(figure):
    (finding,) = found_in(201, lambda number: {figure: (300 + number * (number < 198)) * MIB})
    assert 460 < float(re.search(r" to ([\d.]+) MiB", finding.title)[1]) < 500


def test_a_leak_that_sets_in_late_is_found_soon():
    (finding,) = found_in(11_500, lambda number: {"resident_bytes": (500 + max(number - 10_000, 0)) * MIB})
    assert "grows by 1.0 MiB a step" in finding.title


@pytest.mark.parametrize("onset", [40, 200, 3003])
def test_an_early_change_is_not_forgotten(onset):
    (finding,) = found_in(20_000, lambda number: {"other": 20 * (number >= onset)})
    assert finding.steps == (pytest.approx(onset, abs=3), 19_999)


@pytest.mark.parametrize("epoch", [1, 100])
def test_steps_whose_numbers_begin_again_keep_their_order(epoch):
    def change(number):
        return {
            "number": number % epoch,
            "data": 50 * (number >= 350),
            "resident_bytes": (500 + number) * MIB,
        }

    slower, leak = found_in(600, change)
    assert (slower.kind, slower.steps[0]) == ("regression", 350 % epoch)
    assert slower.share == pytest.approx(250 / 850, rel=0.05)
    assert "grows by 1.0 MiB a step" in leak.title


def test_a_second_change_is_found_after_a_first():
    found = found_in(600, lambda number: {"data": 20 * (number >= 100), "other": 15 * (number >= 500)})
    assert [(each.subject, each.steps[0]) for each in found] == [("data", 100), ("train.py in log", 500)]


def growing(size_at, children_at=lambda number: 0, **fields):
    rows = [
        Row(
            number,
            "train",
            number * 10**9,
            10**9,
            resident_bytes=size_at(number),
            children_bytes=children_at(number),
        )
        for number in range(1, 240)
    ]
    (found,) = memory_growth.find(of_rows(rows, **fields))
    return found


def test_growth_is_dated_to_its_start_and_allows_for_the_hosts_other_ranks():
    found = growing(
        lambda number: (500 + 2 * max(number - 130, 0)) * MIB, free_host_bytes=800 * MIB, ranks_on_host=4
    )
    assert "2.0 MiB a step, from 500.0 MiB at step 130 to 718.0 MiB" in found.title
    assert (found.steps[0], found.ends_run_in_ns) == (130, pytest.approx(100e9))


def test_growth_is_put_down_to_workers_or_to_a_profiler():
    assert "child processes" in growing(lambda _: 500 * MIB, lambda number: number * MIB).title
    assert (
        "torch.profiler has been recording since step 0"
        in growing(lambda number: number * MIB, profiled_since=0).title
    )


def at_random(chance, fields):
    dice = random.Random(1)
    return lambda number: fields if dice.random() < chance else {}


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda number: {}, id="steady"),
        pytest.param(lambda number: {"other": 1.5 * (number > 300)}, id="a change of 3 %"),
        pytest.param(lambda number: {"other": 30 * (200 < number < 350)}, id="a spell that passed"),
        pytest.param(lambda number: {"forward": 60 * (number < 40)}, id="warming up"),
        pytest.param(lambda number: {"slowdown": 1 + 0.4 * (number > 300)}, id="a slower core"),
        pytest.param(at_random(0.05, {"other": 200}), id="stray spikes"),
        pytest.param(at_random(0.4, {"forward": 60, "elements": 400}), id="varied sizes"),
        pytest.param(lambda number: {"backward": 90, "kind": (3,)} if number % 5 == 0 else {}, id="a GAN"),
        pytest.param(
            lambda number: {"resident_bytes": round(2000 - 1500 * 0.99**number) * MIB}, id="a cache fills"
        ),
        pytest.param(
            lambda number: {"device_bytes": (500 + 300 * (number // 250)) * MIB}, id="an allocator jumps"
        ),
        pytest.param(lambda number: {"resident_bytes": (500 + 5 * (number % 70)) * MIB}, id="a sawtooth"),
    ],
)
def test_healthy_histories_have_no_finding(change):
    assert found_in(600, change) == []


def rank(number, *incidents, last=29, finished=True, open_step=None):
    fields = {
        "rank": number,
        "world_size": 3,
        "incidents": list(incidents),
        "last_number": last,
        "finished": finished,
        "last_step_unix_ns": 10**9,
    }
    return made_up({"forward": 10}, steps=30, **fields, open_step=open_step)


def incident(kind, second, explanation, **fields):
    return Incident(kind, "train", 30, second * 10**9, explanation=explanation, **fields)


LOST_PEER = incident(
    "error",
    5,
    "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer",
    waits_for_ranks=True,
)
WAITING = incident(
    "stalled", 5, "no activity for 60 s in gloo:all_reduce at train.py:3 in main", waits_for_ranks=True
)
TERMINATED = incident(
    "died", 6, "died in step 30, in the backward phase: it was killed by SIGTERM", signal="SIGTERM"
)
KILLED = incident("died", 7, "died in step 30, in the forward phase: it was killed by SIGKILL")
HANDLING = OpenStep(
    "train", 30, Site("train.py", 20, "main"), "ValueError: bad, raised at train.py:8 in parse", False
)


@pytest.mark.parametrize(
    ("culprit", "others", "kind", "words"),
    [
        (
            rank(1, incident("error", 9, "ValueError: bad", site=Site("a.py", 8, "parse"))),
            [LOST_PEER],
            "failed",
            "ValueError: bad, raised at a.py:8",
        ),
        (rank(1, KILLED), [LOST_PEER], "died", "Rank 1 died"),
        (rank(1, KILLED), [TERMINATED], "died", "Rank 1 died"),
        (rank(1, KILLED, open_step=HANDLING, finished=False), [WAITING], "failed", "ValueError: bad"),
        (
            rank(1, incident("stalled", 6, "no activity at a.py:2 in f")),
            [WAITING, TERMINATED],
            "stalled",
            "a.py:2",
        ),
        (
            rank(
                1, incident("stalled", 4, "no activity at a.py:2 in f"), incident("error", 9, "OSError: bad")
            ),
            [WAITING],
            "failed",
            "OSError: bad. Before that it had stalled: no activity at a.py:2 in f.",
        ),
        (
            rank(1, incident("stalled", 4, "no activity at a.py:2 in f"), LOST_PEER),
            [WAITING],
            "stalled",
            "a.py:2",
        ),
        (
            rank(1, incident("stalled", 6, "no activity", out_of_batches=True)),
            [WAITING],
            "stalled",
            "ran out of batches",
        ),
        (rank(1), [LOST_PEER], "failed", "left its loop after step 29"),
    ],
)
def test_a_rank_that_only_waited_is_never_named(culprit, others, kind, words):
    first = analysis.analyse(Run([rank(0, *others), culprit, rank(2, *others)])).findings[0]
    assert (first.kind, first.ranks) == (kind, [1])
    assert words in first.title
