"""PEFT trains LoRA adapters on a small T5 in a plain loop, with inputs padded to a fixed length."""

import peft
import torch
import transformers

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
configuration = transformers.T5Config(
    vocab_size=made_up.VOCABULARY,
    d_model=128,
    d_kv=32,
    d_ff=512,
    num_layers=2,
    num_heads=4,
    decoder_start_token_id=0,
)
adapters = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_alpha=32, lora_dropout=0.1)
model = peft.get_peft_model(transformers.T5ForConditionalGeneration(configuration), adapters)
tokenizer, optimizer = made_up.tokenizer(), torch.optim.AdamW(model.parameters(), lr=1e-3)


def collate(sentences):
    padding = "longest" if edit("pad_to_longest") else "max_length"
    batch = tokenizer(sentences, padding=padding, max_length=96, truncation=True, return_tensors="pt")
    return {**batch, "labels": torch.randint(3, 6, (len(sentences), 2))}


loader = torch.utils.data.DataLoader([made_up.text(24) for _ in range(8 * sized(56))], 8, collate_fn=collate)
model.train()
stopwatch.time_training()
for batch in loader:
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
