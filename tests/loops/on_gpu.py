"""Kinds of job on the simulated GPU. Each keeps its own account of what the device was given."""

import collections
import contextlib
import gc
import json
import sys
import time
from pathlib import Path

import gpu
import torch
from support.models import captured
from torch import nn
from torch.utils.checkpoint import checkpoint

import otelprof

STEPS = 9


class Truth:
    def __init__(self):
        self.device, self.steps, self.busy = 0, 0, collections.Counter()

    @contextlib.contextmanager
    def phase(self, name):
        before = gpu.busy_ns(self.device)
        yield
        self.busy[name] += gpu.busy_ns(self.device) - before

    def each(self, batches=range(STEPS)):
        """The first is start-up."""
        for batch in batches:
            yield batch
            self.steps += 1
            if self.steps == 1:
                self.restart()
        torch.cuda.synchronize(self.device)
        self.wall = time.perf_counter_ns() - self._start

    def restart(self):
        torch.cuda.synchronize(self.device)
        self.busy.clear()
        self._start, self.untimed = time.perf_counter_ns(), self.steps

    def per_step(self):
        timed = self.steps - self.untimed
        busy = {phase: each / timed for phase, each in self.busy.items()}
        return {"steps": self.steps, "wall": self.wall / timed, "busy": busy, "device": f"cuda:{self.device}"}


class Trainer:
    def __init__(self, truth, layers=2, wrap=lambda model: model, width=64, **options):
        device = f"cuda:{truth.device}"
        self.truth, self.batch = truth, torch.zeros(8, width, device=device)
        self.model = wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)

    def passes(self, forward=None):
        with self.truth.phase("forward"):
            loss = (forward or self.model)(self.batch).square().mean()
        with self.truth.phase("backward"):
            loss.backward()
        return loss

    def update(self):
        with self.truth.phase("optimizer"):
            self.optimizer.step()

    def step(self, forward=None):
        self.optimizer.zero_grad()
        loss = self.passes(forward)
        self.update()
        return loss


class Slow(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.zeros(64)


def reads_the_loss(truth):
    trainer = Trainer(truth)
    for _ in truth.each():
        trainer.step().item()


def runs_ahead(truth):
    trainer = Trainer(truth)
    for _ in truth.each():
        trainer.step()


def fills_the_launch_queue(truth):
    trainer = Trainer(truth, layers=200)
    gpu.set_times(300, 300)
    for _ in truth.each():
        trainer.step()


def starved_by_its_loader(truth):
    trainer = Trainer(truth)
    for _ in truth.each(torch.utils.data.DataLoader(Slow(0.15))):
        trainer.step().item()


def starved_by_python(truth):
    trainer = Trainer(truth)
    for _ in truth.each():
        time.sleep(0.2)
        trainer.step().item()


def hides_its_loader(truth):
    trainer = Trainer(truth)
    for _ in truth.each(torch.utils.data.DataLoader(Slow(0.03))):
        trainer.step()


def hides_half_of_its_loader(truth):
    trainer = Trainer(truth)
    for _ in truth.each(torch.utils.data.DataLoader(Slow(0.2))):
        trainer.step()


def launch_bound(truth):
    trainer = Trainer(truth, layers=300)
    gpu.set_times(0.5, 0.5)
    for _ in truth.each():
        trainer.step()


def accumulates(truth):
    trainer = Trainer(truth)
    gpu.set_times(100, 8000)
    for _ in truth.each():
        for _ in range(3):
            trainer.passes().item()
        trainer.update()


def mixed_precision(truth):
    trainer, scaler = Trainer(truth), torch.amp.GradScaler()
    for _ in truth.each():
        with truth.phase("forward"), torch.autocast("cuda", torch.float16):
            loss = scaler.scale(trainer.model(trainer.batch).square().mean())
        with truth.phase("backward"):
            loss.backward()
        with truth.phase("optimizer"):
            scaler.step(trainer.optimizer)
            scaler.update()


def recomputes_activations(truth):
    trainer = Trainer(truth)
    for _ in truth.each():
        trainer.step(lambda batch: checkpoint(trainer.model, batch, use_reentrant=False)).item()


def compiled(truth):
    trainer = Trainer(truth, wrap=lambda model: torch.compile(model, backend="aot_eager"))
    for _ in truth.each():
        trainer.step().item()


def on_a_side_stream(truth):
    with torch.cuda.stream(torch.cuda.Stream()):
        reads_the_loss(truth)


def on_a_stream_of_another_library(truth):
    with torch.cuda.stream(torch.cuda.ExternalStream(gpu.new_stream())):
        runs_ahead(truth)


def on_the_second_device(truth):
    truth.device = 1
    runs_ahead(truth)


def replays_whole_steps(truth):
    graph = captured(Trainer(truth, capturable=True).step)
    truth.steps = 1
    truth.restart()
    for _ in truth.each():
        with truth.phase("graph"):
            graph.replay()


def replays_both_passes(truth):
    trainer = Trainer(truth)
    graph = captured(trainer.passes)
    for _ in truth.each():
        with truth.phase("graph"):
            graph.replay()
        trainer.update()


def graphed_callables(truth):
    def graphed(model):
        return torch.cuda.make_graphed_callables(model, (torch.zeros(8, 64, device="cuda"),))

    trainer = Trainer(truth, wrap=graphed)
    for _ in truth.each():
        trainer.step().item()


def marks_its_steps(truth):
    trainer = Trainer(truth)
    for _ in truth.each():
        with otelprof.step("train"):
            trainer.step()


def infers(truth):
    model, batch = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))).cuda(), torch.zeros(8, 64).cuda()
    for _ in truth.each():
        with torch.no_grad(), truth.phase("forward"):
            model(batch).cpu()


def replays_inference(truth):
    batch = torch.zeros(64, 64, device="cuda")
    graph = captured(lambda: [batch @ batch for _ in range(5)])
    for _ in truth.each():
        with truth.phase("forward"):
            graph.replay()


def serves_on_a_forward_stream(truth):
    model, batch = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))).cuda(), torch.zeros(8, 64).cuda()
    forward, done = torch.cuda.Stream(), torch.cuda.Event()
    for _ in truth.each():
        with otelprof.step("iteration"):
            with torch.no_grad(), torch.cuda.stream(forward), truth.phase("forward"):
                model(batch)
                done.record()
            done.synchronize()


def run(loops, rank=0):
    gc.disable()
    # The first optimizer spends seconds on imports.
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()
    for loop in loops:
        gpu.set_times(100, 20_000)
        with otelprof.profile(dir=loop.__name__, slow_factor=1e6, run_id="run"):
            loop(truth := Truth())
        Path(loop.__name__, f"own{rank}.json").write_text(json.dumps(truth.per_step()))
        del truth
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    run([globals()[name] for name in sys.argv[1:]])
