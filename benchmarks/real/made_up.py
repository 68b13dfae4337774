"""Made-up data, with the shapes and formats of the data that tutorials download."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unknown>"}
VOCABULARY = 2000
_WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIAL_TOKENS))]


def tokenizer(**options):
    """One token for each word of `text`. The id of padding is 0, and that of the end is 1."""
    import tokenizers
    import transformers

    ids = {word: number for number, word in enumerate([*SPECIAL_TOKENS.values(), *_WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, SPECIAL_TOKENS["unk_token"]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL_TOKENS, **options)


def text(median_words):
    """Lengths are log-normal, as those of sentences and documents roughly are."""
    length = min(4 * median_words, 1 + int(median_words * random.lognormvariate(0, 0.5)))
    return " ".join(random.choices(_WORDS, k=length))


def llama(width=128, layers=2):
    import transformers

    configuration = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(configuration)


def bert_configuration(width=128, layers=2):
    import transformers

    return transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )


def photo(width=500, height=375):
    """A smooth picture, which compresses about as well as a photograph."""
    coarse = np.random.randint(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def photo_folder(count, classes=4):
    """Writes JPEG files of ImageNet's usual size, in a folder for each class."""
    photos = [photo() for _ in range(classes)]
    for number in range(count):
        folder = Path(f"photos/class{number % classes}")
        folder.mkdir(parents=True, exist_ok=True)
        photos[number % classes].save(folder / f"{number}.jpg")
    return "photos"


def mnist(count, transform):
    """torchvision's own MNIST class, holding random digits."""
    import torchvision

    class Digits(torchvision.datasets.MNIST):
        def _check_exists(self):
            return True

        def _load_data(self):
            return torch.randint(256, (count, 28, 28), dtype=torch.uint8), torch.randint(10, (count,))

    return Digits("digits", transform=transform)
