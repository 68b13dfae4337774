"""Trains a small character-level GPT on Python's own reference manual, which ships with Python.

There is no profiler code here:

    otelprof run -- python examples/train_gpt.py

Like most real datasets, this one comes in shards and unpacks each when it first needs it. One shard
is a large archive, and the step that opens it waits for the DataLoader. And for the last third of the
run, a careless check of the gradients slows every step.
"""

import argparse
import bz2
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

CONTEXT, WIDTH, HEADS, LAYERS, BATCH, BYTES = 64, 96, 4, 2, 16, 256


class Shards(IterableDataset):
    def __init__(self, samples):
        text = "\n".join(topics.values()).encode()
        small = bz2.compress(text[:50_000])
        self.shards = [small, small, bz2.compress(text) * 16, small]
        self.samples_per_shard = samples // len(self.shards)

    def __iter__(self):
        for shard in self.shards:
            tokens = torch.frombuffer(bytearray(bz2.decompress(shard)), dtype=torch.uint8)
            for start in torch.randint(len(tokens) - CONTEXT - 1, (self.samples_per_shard,)).tolist():
                yield tokens[start : start + CONTEXT + 1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


def median_gradient(model):
    values = sorted(model.head[1].weight.grad.abs().flatten().tolist())
    return values[len(values) // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(Shards(steps * BATCH), batch_size=BATCH)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in enumerate(loader):
        batch = batch.to(device).long()
        loss = F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step >= steps * 2 // 3 and median_gradient(model) < 1e-9:
            print("the gradients have vanished")
        if step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
