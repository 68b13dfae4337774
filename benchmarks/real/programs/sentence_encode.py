"""sentence-transformers embeds lists of 256 sentences, which it sorts by length."""

import sentence_transformers
import transformers

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
transformers.BertModel(made_up.bert_configuration(width=192, layers=3)).save_pretrained("encoder")
made_up.tokenizer().save_pretrained("encoder")
model = sentence_transformers.SentenceTransformer("encoder", device="cpu")
documents = [[made_up.text(20) for _ in range(256)] for _ in range(sized(12))]
if edit("group_by_length"):
    documents = [[sentence for sentences in documents for sentence in sentences]]
for sentences in documents:
    with stopwatch.step("encode"):
        model.encode(sentences)
