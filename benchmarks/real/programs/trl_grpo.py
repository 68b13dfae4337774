"""TRL trains a small Llama by GRPO. Each step samples eight completions of 24 tokens."""

import datasets
import transformers
import trl

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized


def distinct_letters(completions, **_):
    return [float(len(set(completion))) for completion in completions]


transformers.set_seed(0)
prompts = datasets.Dataset.from_dict({"prompt": [made_up.text(16) for _ in range(4 * sized(7))]})
arguments = trl.GRPOConfig(
    "checkpoints",
    num_train_epochs=1,
    max_completion_length=24,
    steps_per_generation=4 if edit("batch") else None,
    bf16=False,
    use_cpu=True,
    report_to="none",
)
if edit("no_checkpointing"):
    arguments.activation_checkpointing = False
trainer = trl.GRPOTrainer(
    made_up.llama(), distinct_letters, arguments, prompts, processing_class=made_up.tokenizer()
)
stopwatch.time_training()
trainer.train()
