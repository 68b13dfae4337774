"""Jobs whose usual steps waste time. Each gives its step, and with `mended` it follows otelprof's advice."""

import random
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

JOBS = {}


def wastes(subject, ranks=1):
    def register(job):
        JOBS[job.__name__] = job, subject, ranks
        return job

    return register


def training(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def mlp(*widths):
    return nn.Sequential(*(each for a, b in zip(widths, widths[1:]) for each in (nn.Linear(a, b), nn.ReLU())))  # noqa: B905, RUF007


class Around(nn.Module):
    """A layer, and then the work in question."""

    def __init__(self, layer, then):
        super().__init__()
        self.layer, self.then = layer, then

    def forward(self, batch):
        hidden = self.layer(batch)
        return self.then(hidden)


def around(layer, then, batch):
    model = Around(layer, then)
    return training(model, lambda: model(batch).float().mean())


def fitting(model, batch, optimizer=None):
    return training(model, lambda: model(batch).float().mean(), optimizer)


@wastes("vectorize")
def loop_over_samples(mended):
    model, batch = mlp(64, 64, 8), torch.randn(128, 64)
    return training(
        model, lambda: (model(batch) if mended else torch.stack([model(each) for each in batch])).mean()
    )


@wastes("vectorize")
def loss_term_by_term(mended):
    targets = torch.randn(300, 4)

    def errors(outputs):
        if mended:
            return (outputs - targets).abs().sum()
        return sum((output - target).abs().sum() for output, target in zip(outputs, targets, strict=True))

    return around(mlp(32, 4), errors, torch.randn(300, 32))


@wastes("vectorize")
def pairwise_loop(mended):
    def similarities(rows):
        if mended:
            return rows @ rows.T
        return torch.stack([(a * b).sum() for a in rows.unbind() for b in rows.unbind()])

    return around(mlp(32, 32), similarities, torch.randn(20, 32))


@wastes("vectorize")
def returns_step_by_step(mended):
    def running_sums(rewards):
        if mended:
            return rewards.cumsum(0)
        sums = [torch.zeros(8)]
        for reward in rewards.unbind():
            sums.append(sums[-1] + reward)
        return torch.stack(sums[1:])

    return around(mlp(8, 8), running_sums, torch.randn(1000, 8))


@wastes("unbind")
def select_in_a_loop(mended):
    def scan(inputs):
        state, rows = 0, inputs.unbind() if mended else [inputs[at] for at in range(len(inputs))]
        for row in rows:
            state = torch.tanh(row + state)
        return state

    return around(nn.Linear(8, 256), scan, torch.randn(100, 16, 8))


@wastes("unbind")
def slices_in_a_loop(mended):
    def pooled(inputs):
        parts = inputs.split(64) if mended else [inputs[at : at + 64] for at in range(0, len(inputs), 64)]
        return torch.stack([part.sum(0) for part in parts])

    return around(nn.Linear(8, 256), pooled, torch.randn(4096, 8))


@wastes("concatenate_once")
def cat_in_a_loop(mended):
    frames, model = list(torch.randn(100, 32, 512)), mlp(512, 8)

    def loss():
        history = torch.cat(frames) if mended else frames[0]
        for frame in [] if mended else frames[1:]:
            history = torch.cat([history, frame])
        return model(history).mean()

    return training(model, loss)


@wastes("fewer_copies")
def layout_back_and_forth(mended):
    def turned(images):
        for _ in range(0 if mended else 3):
            images = images.transpose(1, 2).contiguous()
            images = images.transpose(1, 2).contiguous()
        return images

    return around(nn.Linear(8, 256), turned, torch.randn(16, 256, 8))


@wastes("fewer_copies")
def table_converted_every_step(mended):
    stored, model = torch.randint(255, (100_000, 128), dtype=torch.uint8), mlp(128, 256, 8)
    table = stored.float()

    def loss():
        features = table if mended else stored.float()
        return model(features[:512]).mean()

    return training(model, loss)


@wastes("fewer_copies")
def repeat_for_expand(mended):
    context, model, batch = torch.randn(1, 256, 256), mlp(256, 256), torch.randn(256, 256)

    def loss():
        shared = context.expand(200, -1, -1) if mended else context.repeat(200, 1, 1)
        return (model(batch) * shared[7]).mean()

    return training(model, loss)


def under_autocast(dtype, mended):
    model, batch = mlp(256, 256, 256), torch.randn(96, 256)

    def loss():
        with torch.autocast("cpu", dtype, enabled=not mended):
            return model(batch).float().mean()

    return training(model, loss)


@wastes("float32")
def float16_on_the_cpu(mended):
    return under_autocast(torch.float16, mended)


@wastes("float32")
def bfloat16_on_the_cpu(mended):
    return under_autocast(torch.bfloat16, mended)


@wastes("float32")
def doubles_from_numpy(mended):
    dtype = torch.float32 if mended else torch.float64
    return fitting(mlp(512, 512, 512).to(dtype), torch.randn(512, 512, dtype=dtype))


def attending(mended, length, is_causal):
    mask = torch.ones(length, length, dtype=torch.bool).triu(1)

    def attend(projected):
        query, key, value = projected.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        if mended:
            return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
        scores = query @ key.transpose(-1, -2) / 4
        scores = scores.masked_fill(mask, -torch.inf) if is_causal else scores
        return scores.softmax(-1) @ value

    return around(nn.Linear(64, 192), attend, torch.randn(2, length, 64))


@wastes("fused_attention")
def attention_by_hand(mended):
    return attending(mended, 768, False)


@wastes("fused_attention")
def causal_attention_by_hand(mended):
    return attending(mended, 512, True)


def optimised(kind, model, **options):
    return fitting(model, torch.randn(16, model[0].in_features), kind(model.parameters(), **options))


@wastes("fused_optimizer")
def adamw_on_wide_layers(mended):
    return optimised(torch.optim.AdamW, mlp(1024, 1024, 1024, 1024), fused=mended)


@wastes("fused_optimizer")
def adam_on_many_layers(mended):
    return optimised(torch.optim.Adam, mlp(*[32] * 80), fused=mended)


@wastes("sparse_gradients")
def dense_embedding(mended, rows=100_000):
    return fitting(
        nn.Sequential(nn.Embedding(rows, 64, sparse=mended), mlp(64, 64)), torch.randint(rows, (512,))
    )


@wastes("sparse_gradients")
def dense_embedding_bag(mended):
    model = nn.Sequential(nn.EmbeddingBag(100_000, 32, sparse=mended), mlp(32, 64))
    return fitting(model, torch.randint(100_000, (64, 8)), torch.optim.Adagrad(model.parameters()))


@wastes("embedding")
def one_hot_for_a_lookup(mended):
    model, ids = nn.Sequential(nn.Linear(4000, 64, bias=False), mlp(64, 64)), torch.randint(4000, (1024,))

    def loss():
        rows = model[0].weight.T[ids] if mended else model[0](F.one_hot(ids, 4000).float())
        return model[1](rows).mean()

    return training(model, loss)


@wastes("gather")
def cross_entropy_by_hand(mended):
    labels = torch.randint(8000, (512,))

    def loss(logits):
        scores = logits.log_softmax(-1)
        return -(scores.gather(1, labels[:, None]) if mended else F.one_hot(labels, 8000) * scores).sum(-1)

    return around(nn.Linear(32, 8000), loss, torch.randn(512, 32))


@wastes("matrix_product")
def distances_by_broadcasting(mended):
    def distances(rows):
        return torch.cdist(rows, rows).square() if mended else (rows[:, None] - rows[None]).square().sum(-1)

    return around(mlp(64, 64), distances, torch.randn(192, 64))


@wastes("fuse_elementwise")
def gelu_by_hand(mended):
    def gelu(x):
        return F.gelu(x) if mended else 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * x.pow(3))))

    return around(nn.Linear(16, 512), gelu, torch.randn(2048, 16))


@wastes("fuse_elementwise")
def layer_norm_by_hand(mended):
    def normalised(x):
        if mended:
            return F.layer_norm(x, x.shape[-1:])
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    return around(nn.Linear(16, 512), normalised, torch.randn(2048, 16))


@wastes("freeze")
def backbone_that_was_not_frozen(mended):
    model = nn.Sequential(mlp(*[512] * 6).requires_grad_(not mended), nn.Linear(512, 10))
    return fitting(model, torch.randn(256, 512), torch.optim.SGD(model[1].parameters()))


@wastes("freeze")
def prompt_before_a_network_that_was_not_frozen(mended):
    model = nn.Sequential(nn.Linear(16, 512), mlp(*[512] * 6).requires_grad_(not mended))
    return fitting(model, torch.randn(256, 16), torch.optim.SGD(model[0].parameters()))


@wastes("no_checkpointing")
def checkpointing_with_room_to_spare(mended):
    model, batch = mlp(*[512] * 9), torch.randn(256, 512)
    return training(
        model, lambda: (model(batch) if mended else checkpoint(model, batch, use_reentrant=False)).mean()
    )


@wastes("precompute")
def positions_in_every_step(mended):
    def table():
        angles = torch.arange(5000)[:, None] * torch.exp(torch.arange(128) * -0.07)
        return torch.cat([angles.sin(), angles.cos()], 1)

    kept = table()
    return around(mlp(256, 256), lambda x: x + (kept if mended else table())[:64], torch.randn(8, 64, 256))


def reading_tokens(batches):
    model, batches = nn.Sequential(nn.Embedding(1000, 128, padding_idx=0), mlp(128, 512, 128)), iter(batches)
    return training(model, lambda: model(next(batches)).mean())


def padded(lengths, to=0):
    return torch.stack([F.pad(torch.arange(1, each + 1), (0, max(to, *lengths) - each)) for each in lengths])


@wastes("padding")
def padded_to_the_maximum(mended):
    lengths = ([random.randint(24, 40) for _ in range(16)] for _ in range(100))
    batches = [padded(each, 0 if mended else 160) for each in lengths]
    return reading_tokens(torch.utils.data.DataLoader(batches, batch_size=None))


@wastes("padding")
def long_and_short_in_one_batch(mended):
    return reading_tokens([padded([29] * 16) if mended else padded([160] + [20] * 15)] * 100)


@wastes("no_sync", ranks=2)
def accumulation_reduces_every_time(mended):
    model, batch = nn.parallel.DistributedDataParallel(mlp(1024, 1024, 1024)), torch.randn(8, 1024)

    def loss():
        for _ in range(3):
            with model.no_sync() if mended else torch.enable_grad():
                model(batch).mean().backward()
        return model(batch).mean()

    return training(model, loss)


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.04)
        return torch.ones(512, 512)


@wastes("data")
def workers_wait_for_files(mended):
    model = mlp(512, 512, 512)
    batches = iter(
        torch.utils.data.DataLoader(
            Files(), batch_size=None, num_workers=5 if mended else 1, prefetch_factor=1
        )
    )
    return training(model, lambda: model(next(batches)).mean())


@wastes("fused_optimizer")
def timm_network(mended):
    import timm

    model = timm.create_model("resnet18")
    return fitting(model, torch.randn(2, 3, 32, 32), torch.optim.AdamW(model.parameters(), fused=mended))


@wastes("padding")
def fine_tune(mended):
    import transformers

    configuration = transformers.DistilBertConfig(
        vocab_size=1000, n_layers=2, dim=256, hidden_dim=1024, n_heads=4
    )
    model = transformers.DistilBertForSequenceClassification(configuration)
    ids, labels = padded([18, 20, 22, 24], 0 if mended else 128), torch.zeros(4, dtype=torch.long)
    return training(model, lambda: model(input_ids=ids, attention_mask=ids != 0, labels=labels).loss)


def small_gpt():
    import transformers

    sizes = {"vocab_size": 1000, "n_layer": 2, "n_embd": 256, "n_head": 4, "activation_function": "relu"}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)
    ).eval()


@wastes("kv_cache")
def server_generates_with_no_cache(mended):
    model, prompt = small_gpt(), torch.arange(1, 129)[None]
    return lambda: model.generate(prompt, max_new_tokens=10, use_cache=mended, pad_token_id=0)


@wastes("kv_cache")
def own_loop_generates_with_no_cache(mended):
    model, tokens, state = small_gpt(), [torch.arange(1, 129)[None]], {}

    @torch.no_grad()
    def step():
        output = model(tokens[-1] if state else torch.cat(tokens, 1), use_cache=mended, **state)
        state.update({"past_key_values": output.past_key_values} if mended else {})
        tokens.append(output.logits[:, -1:].argmax(-1))

    return step
