"""Training loops as people write them. These are also the contract tests of torch's private seams."""

import time

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
from support.jobs import eventually
from support.models import Training
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import otelprof


def count(steps, name):
    return [len(step.find(name)) for step in steps]


def test_accumulated_micro_batches_are_one_step(record):
    training = Training()
    with record(level="ops") as run:
        for _ in range(3):
            for _ in range(4):
                training.loss().backward()
            training.optimizer.step()
    assert count(run.steps, "backward") == [4, 4, 4]
    assert all("forward" in op.ancestors() for op in run.steps[1].find("aten::linear"))


def test_ranges_that_appear_in_backward_passes_are_found_and_then_always_seen(record):
    training = Training()

    def marked(gradient):
        with torch.profiler.record_function("reduce"):
            return gradient

    with record(level="steps") as run:
        training.run(10)
        training.model[0].weight.register_hook(marked)
        training.run(30)
    assert count(run.steps, "reduce")[32:] == [1] * 8
    assert count(run.steps, "Optimizer.step#AdamW.step") == [1] * 40


def two_optimizers(training):
    first, _, second = training.model
    return torch.optim.SGD(first.parameters()), torch.optim.AdamW(second.parameters())


def test_optimizers_with_no_backward_between_them_end_one_step(record):
    training = Training()
    optimizers = two_optimizers(training)
    with record(level="ops") as run:
        for _ in range(4):
            training.loss().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert [step.number for step in run.steps] == [0, 1, 2, 3]
    assert (
        count(run.steps, "Optimizer.step#SGD.step")
        == count(run.steps, "Optimizer.step#AdamW.step")
        == [1] * 4
    )
    assert run.summary["steps"]["train"]["sampled"]["ops"] == 4
    assert sum(run.phases().values()) == pytest.approx(sum(step.duration for step in run.steps), abs=1000)


@pytest.mark.parametrize(("batches", "passes"), [(1, [2] * 2), (2, [1] * 4)])
def test_optimizers_with_a_backward_each_end_one_step_for_each_batch(record, batches, passes):
    training = Training()
    loader = iter(DataLoader(range(4)))
    with record() as run:
        for turn, optimizer in enumerate(two_optimizers(training) * 2):
            if turn % 2 < batches:
                next(loader)
            training.loss().backward()
            optimizer.step()
    assert count(run.steps, "backward") == passes


def test_an_optimizer_with_no_backward_still_ends_steps(record):
    training = Training()
    training.loss().backward()
    with record() as run:
        for _ in range(3):
            training.optimizer.step()
    assert len(run.steps) == 3


def test_optimizers_inside_a_backward_pass_end_one_step(record):
    training = Training()
    for parameter in training.model.parameters():
        optimizer = torch.optim.SGD([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    with record() as run:
        for _ in range(3):
            training.loss().backward()
    assert count(run.steps, "Optimizer.step#SGD.step") == [4, 4, 4]


def test_a_step_that_the_scaler_skips_is_still_a_step(record):
    training, scaler = Training(), torch.amp.GradScaler("cpu")
    with record() as run:
        for factor in (1, float("inf"), 1):
            training.optimizer.zero_grad()
            scaler.scale(training.loss() * factor).backward()
            scaler.step(training.optimizer)
            scaler.update()
    assert count(run.steps, "Optimizer.step#AdamW.step") == [1, 0, 1]


@pytest.mark.slow
def test_lbfgs_has_its_forward_passes_inside_the_optimizer(record):
    training = Training(optimizer=torch.optim.LBFGS)

    def closure():
        training.optimizer.zero_grad()
        loss = training.loss()
        loss.backward()
        return loss

    with record(level="ops") as run:
        for _ in range(2):
            training.optimizer.step(closure)
    assert len(run.steps) == 2
    assert len(run.steps[1].find("backward")) > 1
    assert {op.parent.name for op in run.steps[1].find("aten::linear")} == {"forward"}
    assert {"forward", "backward", "optimizer"} <= set(run.phases())


class Traceable(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {})

    def step(self):
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.1 * parameter.grad)


def compile_model(training):
    training.model = torch.compile(training.model, backend="aot_eager", fullgraph=True, dynamic=True)


def compile_optimizer(training):
    training.optimizer.step = torch.compile(training.optimizer.step, backend="eager")


def compile_traceable_optimizer(training):
    optimizer = training.optimizer = Traceable(training.model.parameters(), 0)
    optimizer.step = torch.compile(lambda: Traceable.step(optimizer), backend="eager", fullgraph=True)


def compile_whole_step(training):
    training.step = torch.compile(training.step, backend="eager")


def compile_with_our_calls_inside(training):
    model = training.model

    def forward(batch):
        otelprof.count("samples", 4)
        return model.train()(batch)

    training.model = torch.compile(forward, backend="eager", fullgraph=True)


@pytest.mark.parametrize("level", ["auto", "deep"])
@pytest.mark.parametrize(
    "compile_part",
    [
        compile_model,
        compile_optimizer,
        compile_traceable_optimizer,
        compile_whole_step,
        compile_with_our_calls_inside,
    ],
)
@pytest.mark.slow
def test_torch_compile_gets_no_added_break_recompile_or_warning(compile_part, level, record, recwarn):
    def outcome():
        torch._dynamo.reset()
        counters.clear()
        recwarn.clear()
        training = Training()
        compile_part(training)
        losses = [training.step(torch.ones(rows, 8)).item() for rows in (4, 5, 6, 7)]
        breaks = sum(counters["graph_break"].values())
        return losses, breaks, counters["stats"]["unique_graphs"], {str(each.message) for each in recwarn}

    *without, warnings = outcome()
    with record(level=level) as run:
        *profiled, profiled_warnings = outcome()
    assert profiled == without
    assert profiled_warnings <= warnings
    assert len(run.steps) == 4
    assert {"compile", "backward", "optimizer"} <= set(run.phases())


def evaluate(training):
    training.model.eval()
    for batch in DataLoader(torch.randn(8, 8), batch_size=4):
        with torch.no_grad():
            training.loss(batch)
            time.sleep(0.15)


@pytest.mark.parametrize("back_to_training", [True, False])
@pytest.mark.slow
def test_evaluation_is_a_phase_and_neither_slow_nor_stalled(record, back_to_training):
    training = Training()
    with record(stall_after="100ms", slow_factor=100) as run:
        for number, batch in enumerate(DataLoader(torch.randn(60, 8), batch_size=4)):
            training.step(batch)
            if number == 11:
                evaluate(training)
                if back_to_training:
                    training.model.train()
    assert not [incident for incident in run.summary["incidents"] if incident["number"] == 12]
    (span,) = run.steps[12].find("eval")
    assert 0.3e9 < span.duration <= run.phases()["eval"]
    assert "eval" not in run.steps[12].find("backward")[0].ancestors()


def test_training_in_eval_mode_is_not_evaluation(record):
    training = Training()
    training.model.register_forward_hook(lambda *_: time.sleep(0.05))
    with record(level="steps") as run:
        for _ in range(3):
            training.model.eval()
            training.step()
    assert [span.name for step in run.steps for span in step.children if span.name == "backward"] == [
        "backward"
    ] * 3
    assert run.phases()["forward"] > 0.15e9


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.distributed.checkpoint.save(state, checkpoint_id=path),
    ],
)
def test_saving_is_a_checkpoint(record, tmp_path, save):
    training = Training()
    with record() as run:
        training.run(2)
        save(training.model.state_dict(), tmp_path / "checkpoint")
        training.step()
    assert [span.name for span in run.steps[2].children].count("checkpoint") == 1
    totals = run.summary["steps"]["train"]
    assert (
        totals["histogram_sum_ns"]
        == run.steps[1].duration + run.steps[2].duration - run.phases()["checkpoint"]
    )


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.slow
def test_ops_outside_any_model_get_windows_and_an_idle_process_is_not_stalled(record):
    weight, registry = torch.ones(8, 8), otelprof.collector()

    def windows():
        return sum(
            s.value for f in registry.collect() for s in f.samples if s.name.endswith("sampled_steps_total")
        )

    def serve():
        with torch.no_grad():
            for _ in range(20):
                torch.nn.functional.linear(torch.ones(1, 8), weight)

    with record(stall_after="100ms", level="ops") as run:
        serve()
        eventually(lambda: windows() == 1)
        for burst in (2, 3):
            serve()
            eventually(lambda burst=burst: windows() >= burst)
            time.sleep(0.3)
    assert {step.name for step in run.steps} == {"window"}
    assert sum(count(run.steps, "aten::linear")) == 60
    assert run.steps[-1].end == run.steps[-1].find("aten::linear")[-1].end
    assert run.summary["incidents"] == []
