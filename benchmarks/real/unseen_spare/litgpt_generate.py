"""LitGPT samples 32 tokens for each prompt, with a cache as long as the model's context."""

import torch
from litgpt import GPT, Config
from litgpt.generate.base import generate

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = GPT(Config.from_name("pythia-14m")).eval()
if edit("int8_weights"):
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
if edit("shorter_cache"):
    model.max_seq_length = 64
model.set_kv_cache(batch_size=1)
for length in torch.randint(8, 32, (sized(24),)).tolist():
    with stopwatch.step("generate"):
        generate(model, torch.randint(50_000, (length,)), length + 32, temperature=0.8, top_k=50)
