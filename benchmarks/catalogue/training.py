"""What the catalogue's jobs share."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Case:
    job: Callable
    # A regular expression for the true cause, in otelprof's verdict and advice. Empty for a healthy job.
    cause: str
    # The same for traceml-ai's diagnoses, where it has a word for it.
    in_traceml: str
    ranks: int


CASES = {}
# A peer that needs its steps marked replaces this.
marks = {"step": lambda model: contextlib.nullcontext()}


def case(cause="", in_traceml="", ranks=1):
    def register(job):
        CASES[job.__name__] = Case(job, cause, in_traceml, ranks)
        return job

    return register


class Training:
    """Steps of about 10 ms of real arithmetic."""

    def __init__(self, ranks=1):
        torch.manual_seed(0)
        layers = [layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.GELU())]
        self.layers = nn.Sequential(*layers)
        self.model = nn.parallel.DistributedDataParallel(self.layers) if ranks > 1 else self.layers
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.batch = torch.randn(256, 256)

    def step(self, batch=None):
        with marks["step"](self.model):
            loss = self.model(self.batch if batch is None else batch).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss

    def steps(self, count):
        """Gives each step's number before that step."""
        for number in range(count):
            yield number
            self.step()

    def run(self, batches):
        for batch in batches:
            self.step(batch)


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, seconds=lambda index: 0):
        self.count, self.seconds, self.sample = count, seconds, torch.randn(256, 256)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds(index))
        return self.sample


def loader(count, seconds=lambda index: 0, **options):
    return torch.utils.data.DataLoader(Samples(count, seconds), batch_size=None, **options)


@contextlib.contextmanager
def busy_processes(count):
    """They inherit this process's cores."""
    others = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()
