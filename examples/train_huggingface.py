"""Hugging Face's Trainer with accumulation, evaluation and checkpoints, and no profiler code.

pip install transformers accelerate
otelprof run -- python examples/train_huggingface.py
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

tokens = torch.tensor(list("\n".join(topics.values()).encode()))
samples = [{"input_ids": row, "labels": row} for row in tokens.split(32)[:-1]]
config = GPT2Config(
    vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=40,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=15,
        save_steps=15,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        report_to=[],
    )
    Trainer(
        GPT2LMHeadModel(config), arguments, train_dataset=samples[512:], eval_dataset=samples[:512]
    ).train()
