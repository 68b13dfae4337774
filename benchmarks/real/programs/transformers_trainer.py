"""The Trainer of transformers fine-tunes a small BERT, with accumulation, evaluation and checkpoints."""

import datasets
import transformers

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
tokenizer, steps = made_up.tokenizer(), sized(48, at_least=2)
reviews = [{"text": made_up.text(40), "label": number % 2} for number in range(16 * steps)]
reviews = datasets.Dataset.from_list(reviews).map(lambda batch: tokenizer(batch["text"]), batched=True)
arguments = transformers.TrainingArguments(
    "checkpoints",
    num_train_epochs=1,
    gradient_accumulation_steps=2,
    train_sampling_strategy="group_by_length" if edit("group_by_length") else "random",
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    use_cpu=True,
    report_to="none",
)
trainer = transformers.Trainer(
    transformers.BertForSequenceClassification(made_up.bert_configuration()),
    arguments,
    train_dataset=reviews,
    eval_dataset=reviews.select(range(32)),
    processing_class=tokenizer,
)
stopwatch.time_training()
trainer.train()
