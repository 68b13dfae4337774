"""An ordinary fine-tune of DistilBERT, which tells the chapters of Python's reference manual apart.

Its flags are the changes that otelprof advises. It downloads the model, which takes 270 MB.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    Trainer,
    TrainingArguments,
)

NAME = "distilbert/distilbert-base-uncased"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--padding", default="max_length")
parser.add_argument("--optim", default="adamw_torch")
parser.add_argument("--steps", type=int, default=16)
given = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
lines = [(line, label) for label, text in enumerate(topics.values()) for line in text.splitlines() if line]


def collate(samples):
    batch = tokenizer([line for line, _ in samples], padding=given.padding, max_length=64, truncation=True)
    return BatchEncoding({**batch, "labels": [label for _, label in samples]}, tensor_type="pt")


model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(topics))
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=given.steps,
        per_device_train_batch_size=4,
        optim=given.optim,
        save_strategy="no",
        remove_unused_columns=False,
    )
    Trainer(model, arguments, data_collator=collate, train_dataset=lines).train()
