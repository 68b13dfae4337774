import accelerate
import datasets
import lightning
import tokenizers
import torch
import transformers
import trl
from torch import nn

from loops.clock import STEPS, Descent, Layer, Samples, loader, run

ARGUMENTS = {
    "output_dir": "saved",
    "max_steps": STEPS,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
}


def with_accelerate(clock):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = Layer(clock)
    # It fetches one batch ahead.
    model, optimizer, batches = accelerator.prepare(
        model, Descent(model.parameters(), clock), loader(clock, 2 * STEPS)
    )
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()


class Scored(nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.layer = Layer(clock, 60, 80)

    def forward(self, input_ids):
        return {"loss": self.layer(input_ids).sum()}


def with_hugging_face(clock, steps=STEPS, resume=None):
    model = Scored(clock)
    transformers.Trainer(
        model,
        transformers.TrainingArguments(**{**ARGUMENTS, "max_steps": steps}),
        train_dataset=Samples(clock, 100, {"input_ids": torch.ones(8)}),
        optimizers=(Descent(model.parameters(), clock), None),
    ).train(resume)


def with_hugging_face_resumed(clock):
    with_hugging_face(clock, 2 * STEPS, f"saved/checkpoint-{STEPS}")


def with_trl(clock):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.transformer.h[0].mlp = Layer(clock, 200, 200)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    trl.SFTTrainer(
        model,
        trl.SFTConfig(**ARGUMENTS, gradient_checkpointing=False, bf16=False, save_strategy="no"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]] * 100}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
        optimizers=(Descent(model.parameters(), clock), None),
    ).train()


def with_lightning(clock, steps=STEPS, resume=None):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = Layer(clock)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return Descent(self.parameters(), clock)

    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", **quiet)
    trainer.fit(Model(), loader(clock, 100), ckpt_path=resume)
    trainer.save_checkpoint("last.ckpt")


def with_lightning_resumed(clock):
    with_lightning(clock, 2 * STEPS, "last.ckpt")


if __name__ == "__main__":
    run(
        [
            with_accelerate,
            with_hugging_face,
            with_hugging_face_resumed,
            with_trl,
            with_lightning,
            with_lightning_resumed,
        ]
    )
