"""Jobs on the simulated GPU. The argument names one."""

import sys
import time

import gpu
import torch
import torch.distributed as dist
from loops.on_gpu import Trainer, Truth

from benchmarks.real import stopwatch


def augment():
    time.sleep(0.03)


def device_bound():
    trainer = Trainer(Truth())
    gpu.set_times(100, 8000)
    for _ in range(50):
        trainer.step().item()


def launch_bound():
    trainer = Trainer(Truth(), layers=100)
    gpu.set_times(0.5, 0.5)
    for _ in range(60):
        trainer.step()


def starved():
    trainer = Trainer(Truth())
    gpu.set_times(50, 3000)
    for _ in range(50):
        augment()
        trainer.step().item()


def _with_a_late_rank(before_step):
    dist.init_process_group("nccl")
    hosts = dist.new_group(backend="gloo")
    trainer = Trainer(Truth(), wrap=torch.nn.parallel.DistributedDataParallel)
    gpu.set_times(50, 4000)
    gpu.set_transfer(500)
    for _ in range(50):
        if dist.get_rank() == 1:
            augment()
        before_step(hosts)
        trainer.step().item()
    dist.destroy_process_group()


def waits_on_the_device():
    _with_a_late_rank(lambda hosts: None)


def waits_on_the_host():
    _with_a_late_rank(lambda hosts: dist.all_reduce(torch.ones(1), group=hosts))


stopwatch.time_training()
globals()[sys.argv[1]]()
