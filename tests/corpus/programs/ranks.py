"""DDP over gloo. The arguments are the function that gives each batch, and the number of steps."""

import sys
import time

import torch
import torch.distributed as dist

from benchmarks.real import stopwatch


class Model(torch.nn.Linear):
    def forward(self, batch):
        # Sleeping stands for arithmetic, so that the ranks do not compete for the cores.
        time.sleep(len(batch) * 0.002)
        return super().forward(batch)


def verify_shard():
    time.sleep(0.02)


def even(number):
    return torch.ones(8, 64)


def late_from_step_60(number):
    if dist.get_rank() == dist.get_world_size() - 1 and number >= 60:
        verify_shard()
    return torch.ones(8, 64)


def long_batches_in_turn(number):
    is_long = number % dist.get_world_size() == dist.get_rank()
    return torch.ones(16 if is_long else 6, 64)


dist.init_process_group("gloo")
batch_of = globals()[sys.argv[1]]
model = torch.nn.parallel.DistributedDataParallel(Model(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
dist.barrier()
stopwatch.time_training()
for number in range(int(sys.argv[2])):
    model(batch_of(number)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
