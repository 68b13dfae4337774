"""Steps that do more work by design, and cycles of a rollout and its updates, from made-up tables."""

import random

import pytest
from support.made_up import LOG, MS, line, made_up, of_rows, recorded, slow_step, step

from otelprof.analysis.detectors import change, periodic
from otelprof.analysis.summary import of_run
from otelprof.tables.rows import OpRow
from otelprof.tables.run import Run
from otelprof.tables.site import Site

UPDATE, ROLLOUT = (1, 1, 0), (1, 1, 4)
ENVIRONMENT = Site("/job/env.py", 5, "step")


def noisy(number, phases, **fields):
    speed = random.Random(number).gauss(1, 0.03)
    return step(number, {phase: speed * ms for phase, ms in phases.items()}, **fields)


def found_in(rows, recorded_steps=()):
    process = of_rows(rows, recorded_steps)
    return [*change.find(process), *periodic.find(process)]


def episode(number, actions, logging_ms=0):
    """A neighbour takes half of the core all along."""
    phases = {"forward": actions, "backward": actions / 2, "optimizer": 1, "other": 1 + logging_ms}
    row = noisy(number, phases, model_calls=actions, elements=4 * actions, lines=[line(LOG, logging_ms)])
    row.waits_ns = {"core": row.time_ns // 2}
    return row


@pytest.mark.parametrize(
    "actions",
    [
        pytest.param(lambda number: 15 if number < 200 else 200, id="at one step"),
        pytest.param(lambda number: 15 + number, id="bit by bit"),
        pytest.param(lambda number: 15 if number % 5 else 200, id="one in five"),
    ],
)
def test_longer_episodes_and_a_steady_neighbour_are_no_fault(actions):
    assert found_in(episode(number, actions(number)) for number in range(300)) == []


def test_a_fault_that_begins_with_the_longer_episodes_is_found():
    rows = [episode(number, *((20, 0) if number < 200 else (40, 60))) for number in range(300)]
    (finding,) = found_in(rows)
    assert (finding.kind, finding.site, finding.steps[0]) == ("regression", LOG, 200)
    # Half of the logging's time is the neighbour's.
    assert finding.claimed_ns == pytest.approx(100 * 30 * MS, rel=0.15)


def test_a_curriculum_is_mentioned_and_claims_nothing():
    def stage(number):
        length = 1 if number < 100 else 3
        return noisy(number, {"forward": 10 * length**1.5, "optimizer": 5}, model_calls=1, elements=length)

    (finding,) = found_in(map(stage, range(200)))
    assert (finding.kind, finding.steps[0], finding.claims) == ("more_work", 100, [])
    assert "inputs 3.0 times as large" in finding.title


@pytest.mark.parametrize(("usual_shape", "kinds"), [("[8, 10]", ["slow_steps"]), ("[8, 100]", [])])
def test_a_large_input_is_a_fault_only_if_no_usual_one_is_as_large(usual_shape, kinds):
    process = made_up(
        {"forward": 100}, [slow_step(50, 5000, "input")], of_each_step={"input_shape": usual_shape}
    )
    (slow,) = (row for row in process.overall if row.is_slow)
    slow.input_shape = "[8, 100]"
    summary = of_run.analyse(Run([process]))
    assert [finding.kind for finding in summary.findings] == kinds
    assert ("cap its size" in summary.incidents[0].advice) == bool(kinds)


def test_a_cache_that_fills_token_by_token_is_no_drift():
    rows = (
        noisy(number, {"forward": 10 + number / 20}, name="infer", elements=1, context_tokens=10 + number)
        for number in range(600)
    )
    assert found_in(rows) == []


def cycles(environment_ms=lambda number: 80, rows_a_call=2):
    for number in range(16, 1600):
        phases = {"forward": 2, "backward": 3, "optimizer": 1}
        fields = {"kind": UPDATE, "backward_passes": 1, "model_calls": 1, "elements": 256}
        if number % 16 == 0:
            phases["no_grad"] = 20 + environment_ms(number)
            fields |= {
                "kind": ROLLOUT,
                "no_grad_passes": 100,
                "model_calls": 101,
                "elements": 256 + 100 * 4 * rows_a_call,
                "lines": [line(ENVIRONMENT, environment_ms(number), "no_grad")],
            }
        yield step(number, phases, input_shape="[64, 4]", **fields)


def test_a_cycle_has_its_rollout_its_updates_and_the_rollouts_lines():
    summary = of_run.analyse(Run([of_rows(cycles())]))
    cycle = summary.steps[0].cycle
    assert (cycle.steps, cycle.model_calls) == (16, 100)
    assert (cycle.time_ns, cycle.rollout_ns, cycle.update_ns) == pytest.approx((196 * MS, 100 * MS, 6 * MS))
    assert [(own.site, own.time_ns) for own in cycle.rollout_lines] == [(ENVIRONMENT, pytest.approx(80 * MS))]
    assert summary.findings == []


def test_a_validation_in_training_mode_makes_no_cycle():
    assert of_run.analyse(Run([of_rows(cycles(rows_a_call=64))])).steps[0].cycle is None


def test_a_rollout_that_slows_is_found_though_most_steps_have_none():
    (finding,) = found_in(cycles(lambda number: 80 if number < 800 else 160))
    assert (finding.kind, finding.site, finding.steps[0]) == ("regression", ENVIRONMENT, 800)


def test_an_op_in_which_a_recorded_step_waited_for_a_core_is_not_named():
    def loading(number):
        row = noisy(number, {"data": 1 if number < 100 else 30, "forward": 20}, waits_ns={"core": 8 * MS})
        row.ops_ns = {1: {"aten::mm": 2 * MS}, 150: {"aten::mm": 10 * MS}}.get(number, {})
        return row

    (finding,) = found_in(map(loading, range(200)))
    assert finding.title.endswith("more in data.")


def test_a_drift_names_the_op_that_grows_and_the_collective_that_adds_its_hooks():
    def hooked(number):
        ops = {"aten::mm": 4 * MS, "torch::autograd::AccumulateGrad": number * MS // 80}
        backward = 5 + number / 20 + (3 if number % 20 == 1 else 0)
        return noisy(number, {"forward": 2, "backward": backward}, ops_ns=ops if number % 20 == 1 else {})

    broadcast = OpRow("train", 1, op="c10d::broadcast_", site=LOG, phase="collective", calls=1)
    (finding,) = found_in(map(hooked, range(600)), [recorded(hooked(1), [broadcast])])
    assert finding.kind == "drift"
    assert finding.title.endswith("of it in torch::autograd::AccumulateGrad.")
    assert str(LOG) in finding.advice
