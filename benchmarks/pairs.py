"""Records runs for `benchmarks.compare`: a base, the same again, and one that is 5 % slower in one phase."""

import multiprocessing
import os
import random
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import otelprof
import otelprof.daemon.exporter

PHASES = ("data", "forward", "backward", "optimizer")
SLOWDOWN = 0.05
_STEPS = 200


def _train(folder, slow_phase):
    # Where tensors lie in memory moves a step's time, and differs between real launches.
    padding = [bytearray(random.SystemRandom().randrange(1, 2**17)) for _ in range(20)]
    extra = 0.0

    def work(phase):
        def spin(*_):
            until = time.perf_counter() + (extra if phase == slow_phase else 0)
            while time.perf_counter() < until:
                pass

        return spin

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            batch = torch.randn(128, 256)
            for _ in range(_STEPS):
                work("data")()
                yield batch

    with otelprof.profile(dir=folder):
        model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.GELU())))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        model[0].register_forward_hook(work("forward"))
        model[0].bias.register_hook(work("backward"))
        optimizer.register_step_pre_hook(work("optimizer"))
        start = time.perf_counter()
        for batch in torch.utils.data.DataLoader(Batches(), batch_size=None):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            # A share of the last step's own time, so that it stays 5 % while the machine's speed wanders.
            last, start = start, time.perf_counter()
            extra = SLOWDOWN * (start - last - (extra if slow_phase else 0))
    del padding


def record(folder, count):
    """Each run has a process of its own. The three of a set follow each other in a random order."""
    # The first optimizer takes seconds to import what it needs.
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()
    shuffler, fork = random.Random(0), multiprocessing.get_context("fork")
    with (
        mock.patch.dict(os.environ, OTEL_TRACES_EXPORTER="none", OTEL_METRICS_EXPORTER="none"),
        mock.patch("otelprof.runtime.launch.exporter_command", return_value=None),
    ):
        for number in range(count):
            runs = [("base", ""), ("same", ""), ("slow", PHASES[number % len(PHASES)])]
            for name, phase in shuffler.sample(runs, len(runs)):
                job = fork.Process(target=_train, args=(Path(folder, str(number), name), phase))
                job.start()
                job.join()
