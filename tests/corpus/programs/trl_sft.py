"""TRL fine-tunes a small Llama. Each batch has one text of 128 tokens and seven of 24, so 71 % is padding."""

import random

import datasets
import tokenizers
import transformers
import trl

from corpus.programs import stopwatch

transformers.set_seed(0)
words = ["<pad>", "<end>", *(f"w{number}" for number in range(510))]
vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}))
vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<end>"
)
texts = [" ".join(random.choices(words[2:], k=length - 1)) for length in [128, *[24] * 7] * 40]
configuration = transformers.LlamaConfig(
    vocab_size=512, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2
)
trainer = trl.SFTTrainer(
    transformers.LlamaForCausalLM(configuration),
    trl.SFTConfig(
        "checkpoints",
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=datasets.Dataset.from_dict({"text": texts}),
    processing_class=tokenizer,
)
stopwatch.time_training()
trainer.train()
