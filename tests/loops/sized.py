"""Models whose memory grows with their batch. Each function gives a model and the shape of one sample."""

import gc

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width, linear):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), linear(width, 3 * width)
        self.mlp = nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width))

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (query @ key.mT).relu() @ value
        return x + self.mlp(x)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


class Transformer(nn.Module):
    def __init__(self, width, linear, recomputes):
        super().__init__()
        self.blocks, self.recomputes = nn.ModuleList(Block(width, linear) for _ in range(4)), recomputes

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return x


def _plain(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Convolution(nn.Module):
    """The simulated GPU has no cuDNN, and this is how torch convolves without it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, 3, 3))

    def forward(self, images):
        return F.conv2d(images, self.weight, padding=1).relu()


def transformer(width=256):
    return Transformer(width, _plain, False), (128, width)


def lora_with_checkpointing(width=256):
    return Transformer(width, Adapted, True), (128, width)


def convolutional(width=32):
    return nn.Sequential(Convolution(3, width), *(Convolution(width, width) for _ in range(4))), (3, 64, 64)


def trainer(make, device, **sizes):
    model, shape = make(**sizes)
    model.to(device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])

    def step(batch):
        optimizer.zero_grad()
        loss = model(torch.zeros(batch, *shape, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    step.model, step.optimizer = model, optimizer
    return step


def largest_batch(step):
    """By bisection."""
    fits, fails = 1, 4096
    while fails - fits > 1:
        # A failed step's tensors linger in autograd's thread and in cycles, and would fragment the next try.
        step(1)
        step.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        try:
            step(middle := (fits + fails) // 2)
            fits = middle
        except torch.OutOfMemoryError:
            fails = middle
    return fits
