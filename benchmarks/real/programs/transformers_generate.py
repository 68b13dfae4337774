"""A small Llama generates 24 tokens for each prompt of a list, with its cache of keys and values."""

import torch
import transformers

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
tokenizer, model = made_up.tokenizer(padding_side="left"), made_up.llama(width=256, layers=4).eval()
prompts = [made_up.text(30) for _ in range(sized(56))]
batch_size = 8 if edit("batch") else 1
mode = torch.inference_mode if edit("inference_mode") else torch.no_grad
for first in range(0, len(prompts), batch_size):
    inputs = tokenizer(prompts[first : first + batch_size], padding=True, return_tensors="pt")
    with stopwatch.step("generate"), mode():
        model.generate(**inputs, min_new_tokens=24, max_new_tokens=24)
