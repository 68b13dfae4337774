"""TRL fine-tunes a small Llama on texts of varied length."""

import datasets
import transformers
import trl

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
texts = datasets.Dataset.from_dict({"text": [made_up.text(40) for _ in range(8 * sized(48))]})
arguments = trl.SFTConfig("checkpoints", num_train_epochs=1, bf16=False, use_cpu=True, report_to="none")
if edit("group_by_length"):
    arguments.train_sampling_strategy = "group_by_length"
if edit("no_checkpointing"):
    arguments.activation_checkpointing = False
trainer = trl.SFTTrainer(
    made_up.llama(), arguments, train_dataset=texts, processing_class=made_up.tokenizer()
)
stopwatch.time_training()
trainer.train()
