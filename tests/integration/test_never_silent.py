"""Jobs that train in no usual way still get their steps."""

import re
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import otelprof


def counts(run):
    return {name: each["steps"] for name, each in run.summary["steps"].items() if name != "window"}


def evaluate(model, times=5):
    with torch.no_grad():
        for _ in range(times):
            model(torch.ones(4))


def attack(model, times=5):
    image = torch.ones(4, requires_grad=True)
    for _ in range(times):
        image.data -= torch.autograd.grad(model(image * 2).sum(), image)[0]


def forget_no_grad(model, times=5):
    for _ in range(times):
        model.eval()(torch.ones(4))


@pytest.mark.parametrize(
    ("work", "name"), [(evaluate, "infer"), (attack, "train"), (forget_no_grad, "infer")]
)
@pytest.mark.parametrize("then_trains", [False, True])
def test_what_comes_before_training_is_steps_only_if_none_follows(record, work, name, then_trains):
    model = nn.Linear(4, 4)
    with record() as run:
        optimizer = torch.optim.SGD(model.parameters())
        work(model)
        for _ in range(3 * then_trains):
            model.train()(torch.ones(4)).sum().backward()
            optimizer.step()
    assert counts(run) == ({"train": 3} if then_trains else {name: 5})
    assert [step.number for step in run.steps if step.name != "window"] == list(
        range(3 if then_trains else 5)
    )


def test_a_step_that_another_thread_marks_leaves_the_first_training_step_alone(record):
    model = nn.Linear(4, 4)
    with record() as run:
        optimizer = torch.optim.SGD(model.parameters())
        (server := threading.Thread(target=otelprof.step("ping")(lambda: None))).start()
        server.join()
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert counts(run) == {"ping": 1, "train": 3}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_gradients_that_are_never_used_are_a_finding(job, is_frozen):
    job.python(
        f"model = torch.nn.Linear(4, 4).requires_grad_({not is_frozen})\nfor _ in range(40): "
        f"model(torch.ones(4))"
    )
    assert job.summary["steps"][0]["count"] == 40
    assert ("gradients" in [each["subject"] for each in job.summary["findings"]]) != is_frozen


def test_a_fetch_begins_a_step_of_batch_prediction(record):
    class Rows(list):
        def __getitem__(self, index):
            time.sleep(0.3 if index == 20 else 0)
            return torch.ones(4)

    model = nn.Linear(4, 4)
    with record() as run, torch.no_grad():
        for batch in DataLoader(Rows(range(30))):
            model(batch)
        list(DataLoader(range(3)))
    (slow,) = (each for each in run.summary["incidents"] if each["number"] == 20)
    assert (counts(run), slow["cause"], run.summary["dropped"]) == ({"infer": 30}, "data", [])
    assert re.search(r"in Rows.__getitem__$|in __getitem__$", slow["explanation"])


def test_requests_that_overlap_in_greenlets_are_each_a_step(job):
    job.python(
        """
        import gevent
        class Waits(torch.nn.Linear):
            def forward(self, seconds):
                gevent.sleep(seconds)
                return self.last(torch.ones(2))
        model = Waits(2, 2)
        model.last = torch.nn.Linear(2, 2)
        torch.set_grad_enabled(False)
        gevent.joinall([gevent.spawn(model, 0.05 + 0.02 * each) for each in range(10)])
        """,
        OTELPROF_KEEP="all",
    )
    times = [
        step.duration / 1e9
        for step in sorted(job.steps, key=lambda each: each.number)
        if step.name == "infer"
    ]
    assert [time >= 0.049 + 0.02 * each for each, time in enumerate(times)] == [True] * 10
