"""TRL aligns a small Llama by DPO, against a frozen copy of itself."""

import copy

import datasets
import transformers
import trl

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
pairs = [
    {"prompt": made_up.text(16), "chosen": " " + made_up.text(24), "rejected": " " + made_up.text(24)}
    for _ in range(4 * sized(40))
]
arguments = trl.DPOConfig(
    "checkpoints",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    bf16=False,
    use_cpu=True,
    report_to="none",
)
if edit("no_checkpointing"):
    arguments.activation_checkpointing = False
if edit("group_by_length"):
    pairs.sort(key=lambda pair: len(pair["prompt"]) + max(len(pair["chosen"]), len(pair["rejected"])))
    arguments.train_sampling_strategy = "sequential"
model = made_up.llama()
trainer = trl.DPOTrainer(
    model,
    copy.deepcopy(model),
    arguments,
    train_dataset=datasets.Dataset.from_list(pairs),
    processing_class=made_up.tokenizer(),
)
stopwatch.time_training()
trainer.train()
