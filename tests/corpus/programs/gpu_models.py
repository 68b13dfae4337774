"""Jobs for a real GPU, with random weights: `python gpu_models.py NAME`.

Each prints one line of JSON, with its steps and their median time by its own timer. Every step ends by
reading a result, so the host's clock times the device too.
"""

import json
import statistics
import sys
import time

import torch
from torch import nn


def training(model, loss_of, optimizer):
    model.cuda().train()
    optimizer = optimizer(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        return GPT2LMHeadModel(GPT2Config())


def transformer():
    model, ids = gpt2(), torch.randint(50_000, (8, 1024), device="cuda")
    return training(model, lambda model: model(ids, labels=ids).loss, torch.optim.AdamW)


def resnet():
    from torchvision.models import resnet50

    images, labels = torch.randn(128, 3, 224, 224, device="cuda"), torch.randint(1000, (128,), device="cuda")
    return training(
        resnet50(), lambda model: nn.functional.cross_entropy(model(images), labels), torch.optim.SGD
    )


def launch_bound():
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.ReLU())))
    batch = torch.randn(8, 16, device="cuda")
    return training(model, lambda model: model(batch).square().mean(), torch.optim.AdamW)


def compiled():
    def block():
        return nn.Sequential(nn.LayerNorm(2048), nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048))

    with torch.device("cuda"):
        model, batch = nn.Sequential(*(block() for _ in range(4))), torch.randn(16_384, 2048)
    return training(torch.compile(model), lambda model: model(batch).square().mean(), torch.optim.AdamW)


def generate():
    model, prompts = gpt2().bfloat16().eval(), torch.randint(50_000, (4, 64), device="cuda")
    options = {"attention_mask": torch.ones_like(prompts), "min_new_tokens": 16, "max_new_tokens": 16}
    return lambda: model.generate(prompts, pad_token_id=0, **options).tolist()


# The function that makes the step, the step's name, and how many to run.
JOBS = {
    "transformer": (transformer, "train", 60),
    "resnet": (resnet, "train", 60),
    "launch-bound": (launch_bound, "train", 600),
    "compiled": (compiled, "train", 100),
    "generate": (generate, "generate", 25),
}

if __name__ == "__main__":
    make, name, count = JOBS[sys.argv[1]]
    torch.manual_seed(0)
    step, times = make(), []
    for _ in range(count):
        start = time.perf_counter_ns()
        step()
        times.append(time.perf_counter_ns() - start)
    print(json.dumps({"steps": {name: count}, "median_step_ns": {name: statistics.median_low(times[1:])}}))
