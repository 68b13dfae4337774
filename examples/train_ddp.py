"""The small GPT on several ranks, with no profiler code. The last rank has a slow disk.

otelprof run -- torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import os
import time

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.data import DataLoader
from train_gpt import BATCH, GPT, Shards


def read_batch(samples):
    if dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(0.03)
    return torch.stack(samples).long()


device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(GPT().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for batch in DataLoader(Shards(60 * BATCH), BATCH, collate_fn=read_batch):
    batch = batch.to(device)
    optimizer.zero_grad()
    F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:]).backward()
    optimizer.step()
dist.destroy_process_group()
