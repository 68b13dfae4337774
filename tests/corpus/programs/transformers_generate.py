"""A small Llama generates 12 tokens for each prompt, with its cache of keys and values."""

import torch
import transformers

from corpus.programs import stopwatch

transformers.set_seed(0)
configuration = transformers.LlamaConfig(
    vocab_size=1000, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(configuration).eval()
for length in torch.randint(16, 64, (60,)).tolist():
    prompt = torch.randint(3, 1000, (1, length))
    with stopwatch.step("generate"):
        model.generate(prompt, min_new_tokens=12, max_new_tokens=12, pad_token_id=0)
