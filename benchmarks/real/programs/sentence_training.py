"""sentence-transformers trains on pairs of a question and its answer, with in-batch negatives."""

import datasets
import sentence_transformers
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

transformers.set_seed(0)
transformers.BertModel(made_up.bert_configuration()).save_pretrained("encoder")
made_up.tokenizer().save_pretrained("encoder")
model = sentence_transformers.SentenceTransformer("encoder", device="cpu")
pairs = [{"anchor": made_up.text(10), "positive": made_up.text(30)} for _ in range(16 * sized(40))]
arguments = sentence_transformers.SentenceTransformerTrainingArguments(
    "checkpoints",
    num_train_epochs=1,
    per_device_train_batch_size=16,
    save_strategy="no",
    use_cpu=True,
    report_to="none",
)
if edit("group_by_length"):
    pairs.sort(key=lambda pair: len(pair["positive"]))
    arguments.batch_sampler = lambda dataset, batch_size, **_: sentence_transformers.DefaultBatchSampler(
        range(len(dataset)), batch_size, drop_last=False
    )
trainer = sentence_transformers.SentenceTransformerTrainer(
    model, arguments, datasets.Dataset.from_list(pairs), loss=MultipleNegativesRankingLoss(model)
)
stopwatch.time_training()
trainer.train()
