"""The Trainer of transformers fine-tunes a small BERT, with accumulation, evaluation and checkpoints."""

import torch
import transformers

from corpus.programs import stopwatch

transformers.set_seed(0)
configuration = transformers.BertConfig(
    vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256
)
samples = [{"input_ids": torch.randint(1, 1000, (48,)), "labels": number % 2} for number in range(1024)]
arguments = transformers.TrainingArguments(
    "checkpoints",
    max_steps=60,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=25,
    save_steps=25,
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
model = transformers.BertForSequenceClassification(configuration)
trainer = transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:64])
stopwatch.time_training()
trainer.train()
