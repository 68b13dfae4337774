"""The rollup and the profile, on runs that are drawn at random and on a few that are chosen."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some
from support import account
from support.made_up import LOG, MS, line, of_rows, recorded, slow_step, step

from otelprof.analysis.detectors import joined, segmentation
from otelprof.analysis.summary import of_run, schema
from otelprof.tables.collectives import Sums
from otelprof.tables.devices import Device
from otelprof.tables.groupings import UsualStep
from otelprof.tables.rollup import Rollup
from otelprof.tables.rows import OpRow, total
from otelprof.tables.run import Run
from otelprof.tables.site import NO_SITE, Site
from otelprof.tables.step_tables import Tables

PHASES = ["data", "gc", "other", "collective", "forward", "backward", "eval"]
FORWARD = Site("/job/model.py", 3, "Block.forward")
SITES = some.sampled_from([LOG, FORWARD, Site("/job/train.py", 20, "main")])
MODULES = {"Net": ("Net", 0), "Net.blocks.0": ("Block", 0), "Net.blocks.0.fc": ("Linear", 0)}
TIMES = some.integers(0, 200)


def op(name, ms, phase="forward", site=FORWARD, **fields):
    times = {"host_ns": round(ms * MS), "charged_host_ns": round(ms * MS), "charged_calls": int(bool(name))}
    return OpRow("train", 2, op=name, caller=name, phase=phase, site=site, calls=1, **times | fields)


# Samples and recorded ops are drawn with no regard to their phases, so they often exceed them.
LINES = some.lists(some.builds(line, SITES, TIMES, some.sampled_from(PHASES), some.booleans()), max_size=4)
OPS = some.lists(
    some.builds(
        op,
        some.sampled_from(["aten::mm", "aten::add", ""]),
        some.integers(0, 500),
        some.sampled_from(PHASES),
        SITES | some.just(NO_SITE),
        module=some.sampled_from(["", *MODULES]),
        backward_node=some.sampled_from(["", "MmBackward0"]),
        bytes=some.sampled_from([0, 10**6]),
    ),
    max_size=8,
)


@some.composite
def ranks(draw):
    world_size, count = draw(some.integers(1, 3)), draw(some.sampled_from([3, 60, 300]))
    phases = some.fixed_dictionaries(
        {"forward": some.integers(1, 200)}, optional=dict.fromkeys(PHASES[:4] + PHASES[5:], TIMES)
    )

    def process(rank):
        early, late, lines, onset = draw(phases), draw(phases), draw(LINES), draw(some.integers(0, count))
        waits, kinds = {"core": draw(TIMES) * MS}, draw(some.integers(1, 2))
        rows = [
            step(
                number,
                late if number >= onset else early,
                lines=lines,
                waits_ns=waits,
                kind=(number % kinds,),
            )
            for number in range(count)
        ]
        rows[0].outcome, incidents = "start_up", []
        for number in draw(some.sets(some.integers(1, count - 1), max_size=2)):
            incidents.append(
                slow_step(number, draw(TIMES), draw(some.sampled_from(["code", "cpu", "collective"])))
            )
            rows[number].outcome = incidents[-1].cause
        deep = [recorded(rows[at], draw(OPS), modules=MODULES) for at in range(draw(some.integers(0, 3)))]
        pauses = sum(row.phases_ns.get("eval", 0) for row in rows)
        run_ns = {
            "start_up": rows[0].time_ns + draw(TIMES) * MS,
            "steps": sum(row.time_ns for row in rows[1:]),
            "eval": pauses,
            "after_last_step": draw(TIMES) * MS,
            "between_steps": draw(TIMES) * MS,
        }
        return of_rows(rows, deep, rank=rank, world_size=world_size, incidents=incidents, run_ns=run_ns)

    return [process(rank) for rank in range(world_size)]


@settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(ranks(), some.randoms())
@pytest.mark.slow
def test_the_account_holds_for_any_run_and_any_order_of_ranks(processes, chooser):
    summary = account.check(Run(processes))
    assert [account.life_in_profile(each) for each in processes] == pytest.approx([1] * len(processes))
    shuffled = of_run.analyse(Run(chooser.sample(processes, len(processes))))
    assert schema.as_json(shuffled) == schema.as_json(summary)


@settings(max_examples=25, deadline=None, database=None)
@given(some.integers(1, 3000), some.integers(0, 10**6), some.randoms(use_true_random=True))
def test_a_rollup_loses_no_time_and_is_the_same_when_it_is_resumed(count, first, chooser):
    outcomes = ["", "", "", "gc", "failed"]
    rows = [
        step(number, {"forward": chooser.randint(1, 9), "data": 1}, outcome=chooser.choice(outcomes))
        for number in range(first, first + count)
    ]
    earlier, cut = Rollup(), chooser.randint(0, count)
    earlier.add(rows[:cut])
    rollup = Rollup(earlier.ranges())
    rollup.add(rows[cut:])

    def sums(own):
        return total(
            {(row.outcome, "steps"): row.steps, (row.outcome, "forward"): row.phases_ns["forward"]}
            for row in own
        )

    assert sums(rollup.overall()) == sums(rollup.ranges()[0].rows) == sums(rows)


@pytest.mark.slow
def test_a_rollup_stays_small_however_many_kinds_and_outcomes_there_are():
    rollup = Rollup()
    rollup.add(
        step(at, {"forward": 1}, kind=(at % 1000,), outcome=("", "", "gc")[at % 3]) for at in range(100_000)
    )
    assert len(rollup.ranges()[0].rows) < 3000
    assert len(rollup.overall()) <= 18


def test_the_coarse_rows_of_ranks_begin_at_the_same_steps():
    starts = []
    for first, failed in ((1, 77), (3, 901)):
        rows = (
            step(number, {"forward": 1}, outcome="failed" if number == failed else "")
            for number in range(first, 1500)
        )
        starts.append([row.number for row in of_rows(rows).tables.timeline("train")[1:]])
    assert starts == [list(range(8, 1500, 8))] * 2


def test_ranks_join_on_the_same_steps_in_bounded_space():
    def picked(calls):
        sums = [Sums("0", "all_reduce", 2, calls, 8, calls, [1] * calls)]
        process = of_rows(step(number, {"forward": 1}, collectives=sums) for number in range(20_000))
        return [sample.number for sample in joined.samples_of(process, "train")]

    few, many = picked(64), picked(1)
    assert 48 <= len(few) < len(many) < 300
    assert set(few) <= set(many)
    assert (few[0] < 500, few[-1] > 19_000) == (True, True)


def test_a_step_that_is_judged_again_moves_to_its_new_outcome():
    rollup = Rollup()
    rollup.add(step(number, {"forward": 500 if number == 2 else 10}) for number in range(1, 9))
    rollup.add([step(2, {"forward": 500}, outcome="warm_up", replaces=True)])
    assert {row.outcome: (row.steps, row.time_ns) for row in rollup.overall()} == {
        "": (7, 70 * MS),
        "warm_up": (1, 500 * MS),
    }
    assert [row.outcome for row in Tables.of(rollup).recent("train")][:3] == ["", "warm_up", ""]


def usual_step(phases, *recordings, **of_each_step):
    """Each recording has its step's phases, its ops, and other fields of its row."""
    deep = [recorded(step(2, own, **fields), ops, modules=MODULES) for own, ops, fields in recordings]
    return UsualStep("train", [of_rows((step(number, phases, **of_each_step) for number in range(50)), deep)])


def ops_ms(usual):
    return {name: pytest.approx(cost.host_ns / MS) for name, cost in usual.ops().items()}


def test_one_stalled_call_does_not_decide():
    recordings = [({"forward": 2 + ms}, [op("aten::mm", ms), op("aten::add", 2)], {}) for ms in (8, 600, 8)]
    assert ops_ms(usual_step({"forward": 10}, *recordings)) == {"aten::mm": 8, "aten::add": 2}


def test_a_cold_recording_shrinks_to_its_phase():
    usual = usual_step(
        {"forward": 10},
        ({"forward": 66}, [op("aten::mm", 45, module="Net.blocks.0.fc"), op("aten::add", 15)], {}),
    )
    assert ops_ms(usual) == {"aten::mm": 7.5, "aten::add": 2.5}
    assert {path: own.forward_ns for path, own in usual.modules().items()} == pytest.approx(
        dict.fromkeys(MODULES, 7.5 * MS)
    )


@pytest.mark.parametrize("unlike", [{"elements": 2}, {"kind": (3,)}, {"outcome": "start_up"}])
def test_a_recording_stands_only_for_steps_like_itself(unlike):
    like = {"elements": 128, "kind": (1,)}
    assert (
        usual_step({"forward": 10}, ({"forward": 1}, [op("aten::mm", 1)], like | unlike), **like).ops() == {}
    )


def test_time_that_the_recorded_steps_lacked_goes_to_the_sampled_line_and_not_to_their_ops():
    rows = [
        step(at, {"other": 1 + 90 * (at % 10 == 5)}, lines=[line(LOG, 90 * (at % 10 == 5))])
        for at in range(100)
    ]
    usual = UsualStep("train", [of_rows(rows, [recorded(rows[2], [op("aten::add", 1, "other")])])])
    lines = {
        site: sum(cost.host_ns for _, cost in own) for site, own in usual.by(lambda place: place.site).items()
    }
    assert lines == pytest.approx({FORWARD: MS, LOG: 9 * MS})


def test_a_hook_keeps_its_time_while_backward_ops_go_to_their_forward_lines():
    calls_backward = Site("/job/train.py", 20, "main")
    samples = [line(calls_backward, 21, "backward", in_model=True), line(LOG, 9, "backward")]
    around = "autograd::engine::evaluate_function: MmBackward0"
    ops = [
        op(name, ms, "backward", backward_node="MmBackward0") for name, ms in (("aten::mm", 20), (around, 9))
    ]
    recording = ({"backward": 30}, ops, {})
    usual = usual_step({"backward": 30}, recording, lines=samples)
    lines = {
        site: sum(cost.host_ns for _, cost in own) for site, own in usual.by(lambda place: place.site).items()
    }
    assert lines == pytest.approx({FORWARD: 20 * MS, LOG: 9 * MS, calls_backward: MS})


def test_python_in_a_module_has_both_its_line_and_its_module():
    recording = ({"forward": 10}, [op("", 10, site=NO_SITE, module="Net.blocks.0")], {})
    usual = usual_step({"forward": 10}, recording, lines=[line(FORWARD, 10, in_model=True)])
    assert [(place.site, place.module, cost.host_ns) for place, cost in usual.costs.items()] == [
        (FORWARD, "Net.blocks.0", pytest.approx(10 * MS))
    ]


@settings(max_examples=50, deadline=None, database=None, derandomize=True)
@given(some.lists(some.integers(10, 80), min_size=1, max_size=4), some.randoms(use_true_random=True))
def test_segmentation_finds_each_change_through_noise_and_spikes(lengths, chooser):
    levels = [50 + 20 * (at % 2) for at, length in enumerate(lengths) for _ in range(length)]
    values = [level + chooser.uniform(-1, 1) + 500 * (at % 29 == 4) for at, level in enumerate(levels)]
    found = [each.median for each in segmentation.segments(values) for _ in range(each.start, each.stop)]
    wrong = sum(abs(level - median) > 1 for level, median in zip(levels, found, strict=True))
    assert wrong <= 2 * (len(lengths) - 1)


@pytest.mark.parametrize(
    ("recording", "dropped", "said"),
    [
        ([], [("steps", "no_thread", 1200)], "1,200 more steps were not counted"),
        ([], [("recorded_steps", "queue_full", 2)], "The recorded steps were lost"),
        ([({"elements": 2}, FORWARD)], [], "No recorded step is like the usual ones"),
        ([({}, NO_SITE)], [("details", "step_full", 9)], "8.0 ms of ops has no line"),
        ([({}, FORWARD)], [("details", "step_full", 9)], ""),
    ],
)
def test_what_was_not_counted_is_said_beside_the_steps(recording, dropped, said):
    rows = [step(number, {"forward": 10}, elements=128) for number in range(20)]
    deep = [
        recorded(step(2, {"forward": 10}, **own), [op("aten::mm", 8, site=site)]) for own, site in recording
    ]
    (steps,) = of_run.analyse(Run([of_rows(rows, deep, dropped=dropped)])).steps
    assert [said in gap for gap in steps.gaps] == ([True] if said else [])


def test_a_capture_on_one_of_many_ranks_gives_its_kernels_and_outlives_later_recordings():
    def rank(number):
        rows = [step(at, {"forward": 10}) for at in range(50)]
        launching = op("aten::mm", 1, device_ns=8 * MS, kernels={"gemm": (1, 8 * MS)})
        deep = [recorded(row, [op("aten::mm", 1)]) for row in rows[20:]]
        if number != 13:
            return of_rows(rows, deep, rank=number, world_size=32)
        devices = {"cuda:0": Device(8 * MS, 10 * MS)}
        return of_rows(
            rows, [recorded(rows[5], [launching]), *deep], rank=number, world_size=32, devices=devices
        )

    (steps,) = of_run.analyse(Run(map(rank, range(32)))).steps
    assert [(each.name, each.calls_per_step, each.gpu_ns_per_step) for each in steps.kernels] == [
        ("gemm", 1, 8 * MS)
    ]


def test_a_function_of_one_rank_among_many_has_its_true_mean():
    def rank(number):
        phases = {"other": 64} if number == 13 else {"other": 1, "collective": 63}
        lines = {0: [line(FORWARD, 1)], 13: [line(LOG, 64)]}.get(number, [])
        return of_rows((step(at, phases, lines=lines) for at in range(10)), rank=number, world_size=64)

    (steps,) = of_run.analyse(Run(map(rank, range(64)))).steps
    assert [each.ns_per_step for each in steps.functions] == pytest.approx([MS, MS / 64])


def test_requests_that_end_out_of_order_are_no_new_numbering():
    rows = [step(number, {"forward": 500 if number == 3 else 10}) for number in range(20)]
    for row in rows:
        row.end_unix_ns = 10**12 + row.number * 10 * MS + row.time_ns
    timeline = of_rows(sorted(rows, key=lambda row: row.end_unix_ns)).tables.timeline("train")
    assert [row.position for row in timeline] == list(range(20))
