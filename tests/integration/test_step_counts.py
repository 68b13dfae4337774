"""Each step is counted once, on any thread, and no time is counted twice."""

import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import doubles
from support.models import Training
from torch import nn
from torch.utils.data import DataLoader

import otelprof


def summary_of(run):
    return otelprof.load(run.folder).summary


def counts(summary):
    return {each["name"]: each["count"] for each in summary["steps"] if each["name"] != "window"}


def on_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        for result in [pool.submit(function) for function in functions]:
            result.result()


def overlap(first, second):
    """Steps that are exported at different times may differ a little in their clock's offset."""
    return min(first.end, second.end) - max(first.start, second.start) > 50_000


def own_model(barrier):
    training = Training(optimizer=torch.optim.SGD)

    def iteration():
        loss = training.loss()
        barrier.wait(30)
        loss.backward()
        training.optimizer.step()

    return iteration


def accumulating(barrier):
    training = Training(optimizer=torch.optim.SGD)

    def iteration():
        for _ in range(3):
            loss = training.loss()
            barrier.wait(30)
            loss.backward()
        training.optimizer.step()

    return iteration


def two_optimizers(barrier):
    training = Training()
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in training.model[::2]]

    def iteration():
        loss = training.loss()
        barrier.wait(30)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    return iteration


def skipped_by_a_scaler(barrier):
    training, scaler = Training(optimizer=torch.optim.SGD), torch.amp.GradScaler("cpu")
    factors = itertools.cycle([1, float("inf")])

    def iteration():
        training.optimizer.zero_grad()
        loss = training.loss() * next(factors)
        barrier.wait(30)
        scaler.scale(loss).backward()
        scaler.step(training.optimizer)
        scaler.update()

    return iteration


def repeated(iteration, times):
    return lambda: [iteration() for _ in range(times)]


@pytest.mark.parametrize("make", [own_model, accumulating, two_optimizers, skipped_by_a_scaler])
def test_threads_that_train_have_their_own_steps(make, record):
    barrier = threading.Barrier(3)
    iterations = [make(barrier) for _ in range(3)]
    with record(level="ops") as run:
        on_threads(*[repeated(each, 20) for each in iterations])
    assert counts(summary_of(run)) == {"train": 60}
    assert len({step.number for step in run.steps}) == 60
    for step in run.steps[12:]:
        assert {op["thread.id"] for op in step.find("aten::linear")} == {step["thread.id"]}
        assert len(step.find("backward")) == (3 if make is accumulating else 1)


def test_threads_that_share_an_optimizer_have_their_own_steps(record):
    weight, barrier = nn.Parameter(torch.ones(4)), threading.Barrier(3)
    optimizer = torch.optim.SGD([weight])

    def iteration():
        barrier.wait(30)
        weight.sum().backward()
        barrier.wait(30)
        optimizer.step()

    with record() as run:
        on_threads(*[repeated(iteration, 20)] * 3)
    assert counts(summary_of(run)) == {"train": 60}


def test_threads_that_update_by_hand_have_their_own_steps(job):
    job.python(
        """
        import threading
        barrier = threading.Barrier(2)
        def descend():
            model = torch.nn.Linear(4, 4)
            for _ in range(20):
                loss = model(torch.ones(4)).sum()
                barrier.wait()
                loss.backward()
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter -= parameter.grad
        for thread in [threading.Thread(target=descend) for _ in range(2)]:
            thread.start()
        """
    )
    assert counts(job.summary) == {"train": 40}


def test_threads_that_only_take_gradients_share_the_optimizers_step(record):
    training = Training()
    with record() as run, ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            list(pool.map(lambda _: training.loss().backward(), range(3)))
            training.optimizer.step()
    assert counts(summary_of(run)) == {"train": 10}


def test_an_optimizer_may_step_on_another_thread_than_the_backward_pass(record):
    training = Training()
    with record() as run, ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            training.loss().backward()
            pool.submit(training.optimizer.step).result()
    assert counts(summary_of(run)) == {"train": 10}
    assert [len(step.find("backward")) for step in run.steps] == [1] * 10


def test_training_that_moves_between_threads_is_one_loop(record):
    training = Training()
    with record() as run, ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for pool in [first, second] * 5:
            pool.submit(training.step).result()
    assert [step.number for step in run.steps] == list(range(10))
    assert not any(itertools.starmap(overlap, itertools.pairwise(run.steps)))


@pytest.mark.slow
def test_a_thread_that_has_finished_training_has_not_stalled(record):
    barrier, done = threading.Barrier(2), queue.Queue()
    short, training = own_model(barrier), Training()

    def meet(*_):
        barrier.wait(30)

    def finish_early():
        repeated(short, 5)()
        done.get(timeout=60)

    def go_on():
        with training.model.register_forward_hook(meet):
            training.run(5)
        for _ in range(100):
            training.step()
            time.sleep(0.02)
        done.put(None)

    with record(stall_after="1s") as run:
        on_threads(finish_early, go_on)
    assert (counts(summary_of(run)), run.summary["stalls"]) == ({"train": 110}, 0)


def on_gpu(job, body):
    return counts(job.python("import gpu\n" + body, **doubles.variables()).summary)


def test_threads_that_train_on_a_gpu_share_autograds_thread(job):
    body = """
import threading
from torch.utils.checkpoint import checkpoint
barrier = threading.Barrier(2)
def loop(steps_in_backward):
    model = torch.nn.Linear(8, 8, bias=False).cuda()
    optimizer = Descent(model.parameters())
    if steps_in_backward:
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for _ in range(20):
        batch = torch.ones(2, 8, device="cuda", requires_grad=True)
        loss = checkpoint(model, batch, use_reentrant=True).sum()
        barrier.wait()
        loss.backward()
        if not steps_in_backward:
            optimizer.step()
for thread in [threading.Thread(target=loop, args=(each,)) for each in (False, True)]:
    thread.start()
"""
    assert on_gpu(job, body) == {"train": 40}


def test_a_capture_that_fails_leaves_the_one_around_it_alone(job):
    body = """
import contextlib
model, batch = torch.nn.Linear(8, 8).cuda(), torch.zeros(2, 8, device="cuda")
optimizer, graph, other = Descent(model.parameters()), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
for _ in range(3):
    model(batch).sum().backward()
    optimizer.step()
with torch.cuda.stream(torch.cuda.Stream()):
    graph.capture_begin()
    loss = model(batch).sum()
    with contextlib.suppress(RuntimeError):
        other.capture_begin()
    loss.backward()
    optimizer.step()
    graph.capture_end()
for _ in range(20):
    graph.replay()
gpu.synchronize()
"""
    assert on_gpu(job, body) == {"train": 23}


@torch.no_grad()
def predict(training, batches):
    training.model.eval()
    for batch in batches:
        training.loss(batch)
    training.model.train()


@pytest.mark.parametrize("budget", [0.01, 1e-9], ids=["usual", "lean"])
@pytest.mark.parametrize("evaluates_first", [False, True])
def test_serving_after_training_is_judged(budget, evaluates_first, record):
    training, calls = Training(), itertools.count()
    with record(budget=budget, keep="auto") as run:
        for _ in range(30):
            training.step()
            time.sleep(0.002)
        if evaluates_first:
            predict(training, DataLoader(torch.ones(50, 8)))
        training.model.register_forward_hook(lambda *_: time.sleep(0.5 * (next(calls) == 200)))
        predict(training, [None] * 300)
    found = counts(summary_of(run))
    assert (found["train"], found["infer"]) == (30, pytest.approx(300, abs=70 if evaluates_first else 4))
    query = "SELECT count(*) FROM steps WHERE name = 'infer' AND outcome != '' AND time_ns > 4.9e8"
    assert otelprof.load(run.folder).sql(query).fetchall() == [(1,)]


@pytest.mark.slow
def test_generating_after_training_gives_a_step_for_each_call(record):
    import transformers

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, eos_token_id=None, bos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config), torch.ones(1, 3, dtype=torch.long)
    with record() as run:
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model.eval().generate(ids, max_new_tokens=8)
            model.train()(ids, labels=ids).loss.backward()
            optimizer.step()
        for _ in range(44):
            model.eval().generate(ids, max_new_tokens=8)
    assert counts(summary_of(run)) == {"train": 3, "generate": 40}


def test_an_optimizer_that_was_not_seen_being_built_loses_no_step(record):
    training = Training()
    with record() as run:
        predict(training, [None] * 2)
        training.run(3)
    assert counts(summary_of(run)) == {"infer": 2, "train": 3}


def evaluation_between_steps(training):
    for _ in range(3):
        training.run(3)
        predict(training, [None] * 100)


def last_evaluation_over_a_loader(training):
    training.run(9)
    predict(training, DataLoader(torch.ones(100, 8)))


def short_last_evaluation(training):
    training.run(9)
    predict(training, [None] * 20)


def growing_rollouts(training):
    for length in range(9):
        training.step()
        predict(training, [None] * (40 + 20 * length))


def marked_rollout(training):
    training.run(9)
    with otelprof.phase("rollout"):
        predict(training, [None] * 100)


@pytest.mark.parametrize(
    "work",
    [
        evaluation_between_steps,
        last_evaluation_over_a_loader,
        short_last_evaluation,
        growing_rollouts,
        marked_rollout,
    ],
)
def test_evaluation_and_rollouts_are_not_serving(work, record):
    training = Training()
    with record(level="ops") as run:
        work(training)
    assert (counts(summary_of(run)), run.dropped) == ({"train": 9}, {})
    if work is evaluation_between_steps:
        assert len(run.steps[3].find("aten::linear")) == 2 * 101
        assert run.steps[3].find("eval")


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def act(self, batch):
        time.sleep(0.03)
        scores = self.layer(batch)
        time.sleep(0.03)
        return scores

    def forward(self, batch):
        time.sleep(0.06)
        return self.layer(batch)

    def fit(self, optimizer):
        for _ in range(20):
            time.sleep(0.06)
            self.learn(self.layer(torch.ones(4)), optimizer)

    def learn(self, scores, optimizer):
        scores.sum().backward()
        optimizer.step()


def blames_code_outside_the_model(run):
    return any(each["kind"] == "hot_code" for each in summary_of(run)["findings"])


@pytest.mark.parametrize(
    ("method", "phase"), [("act", "forward"), ("forward", "forward"), ("act", "no_grad")]
)
@pytest.mark.slow
def test_a_models_other_methods_are_the_model(method, phase, record):
    agent = Agent()
    optimizer = torch.optim.SGD(agent.parameters())
    with record() as run:
        for _ in range(20):
            with torch.set_grad_enabled(phase == "forward"):
                scores = getattr(agent, method)(torch.ones(4))
            agent.learn(scores if phase == "forward" else agent.layer(scores), optimizer)
    # Stack samples find this time, and a busy machine takes fewer of them.
    assert run.phases()[phase] > 0.5 * 20 * 0.06e9
    assert not blames_code_outside_the_model(run)


@pytest.mark.slow
def test_a_method_that_holds_the_training_loop_is_not_the_model(record):
    agent = Agent()
    optimizer = torch.optim.SGD(agent.parameters())
    with record() as run:
        agent.fit(optimizer)
    assert run.phases()["other"] > 0.9 * 20 * 0.06e9
    assert blames_code_outside_the_model(run)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("with_grad", [False, True])
@pytest.mark.slow
def test_a_window_overlaps_no_other_step(threads, with_grad, record):
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda *_: time.sleep(0.004))

    def serve():
        with torch.set_grad_enabled(with_grad), torch.profiler.record_function("all requests"):
            for _ in range(100):
                model(torch.ones(4)).cumsum(0)
                time.sleep(0.01)

    with record(level="ops") as run:
        torch.ones(1)
        on_threads(*[serve] * threads)
    windows = [step for step in run.steps if step.name == "window"]
    assert counts(summary_of(run)) == {"infer": 100 * threads}
    assert len({window.number for window in windows}) == len(windows) > 1
    assert not [
        (one, other) for one in windows for other in run.steps if one is not other and overlap(one, other)
    ]
    seen = sum(len(window.find("aten::cumsum")) for window in windows)
    assert seen == 100 if threads == 1 else seen + run.dropped.get(("events", "no_step"), 0) >= 300


def test_an_exception_between_requests_is_recorded(job):
    job.python("with torch.no_grad():\n    torch.nn.Linear(4, 4)(torch.ones(4))\nraise KeyError('late')", 1)
    assert "KeyError" in job.summary["findings"][0]["title"]
