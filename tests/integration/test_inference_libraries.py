"""transformers, sentence-transformers and diffusers on real small models, and doubles of the engines."""

import enum
import sys
import time
from types import ModuleType
from types import SimpleNamespace as Fields

import pytest
import torch
from support.models import Training

import otelprof

pytestmark = pytest.mark.slow


def named(run, name):
    return [step for step in run.steps if step.name == name]


def tokens_of(step):
    return step.get("gen_ai.usage.input_tokens"), step.get("gen_ai.usage.output_tokens")


def phases_of(step):
    return [span.name for span in step.children if span.kind == "phase" and span.name != "gc"]


def gpt2():
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=1, vocab_size=32, eos_token_id=None, bos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    import transformers

    sizes = {"num_layers": 1, "d_model": 8, "d_ff": 8, "d_kv": 8, "num_heads": 1, "vocab_size": 32}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("make", "batch", "options"),
    [
        (gpt2, 2, dict),
        (gpt2, 1, lambda: {"num_beams": 2, "return_dict_in_generate": True}),
        (gpt2, 1, lambda: {"assistant_model": gpt2()}),
        (t5, 2, dict),
    ],
    ids=["greedy", "beams", "assisted", "encoder-decoder"],
)
def test_generate_is_one_step_with_its_tokens(make, batch, options, record):
    model, options = make(), options()
    with record() as run:
        model.generate(torch.ones(batch, 3, dtype=torch.long), max_new_tokens=5, **options)
    (step,) = (each for each in run.steps if each.name != "window")
    assert (step.name, tokens_of(step), phases_of(step)) == (
        "generate",
        (3 * batch, 5 * batch),
        ["prefill", "decode"],
    )
    assert run.summary["work"] == {"input_tokens": 3 * batch, "output_tokens": 5 * batch}


def test_token_times_are_those_of_a_streamer_in_a_marked_step(record):
    class Streamer(list):
        def put(self, tokens):
            time.sleep(0.1 if self else 0.3)
            self.append(time.perf_counter_ns())

        def end(self):
            pass

    model, times = gpt2(), Streamer()
    with record() as run:
        with otelprof.step("request"):
            start = time.perf_counter_ns()
            model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=6, streamer=times)
        sums = {s.name: s.value for family in otelprof.collector().collect() for s in family.samples}
    (step,) = (each for each in run.steps if each.name != "window")
    for figure, own in (
        ("time_to_first_token", times[1] - start),
        ("time_per_output_token", (times[-1] - times[1]) / 5),
    ):
        assert step.get(f"otelprof.step.{figure}_ns") == pytest.approx(own, rel=0.05)
        assert sums[f"otelprof_{figure}_seconds_sum"] == step.get(f"otelprof.step.{figure}_ns") / 1e9


def test_generating_in_a_training_step_is_a_rollout(record):
    model = gpt2()
    with record() as run:
        training = Training()
        model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=2)
        training.step()
    assert ([step.name for step in run.steps], "prefill" in run.phases()) == (["train"], False)
    assert run.summary["work"] == {"input_tokens": 3, "output_tokens": 2}


def test_encode_is_one_step_however_many_batches_it_has(record):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    with record() as run:
        model = SentenceTransformer(name)
        assert model.encode(["one two three"] * 4, batch_size=2).shape == (4, 384)
    (step,) = (each for each in run.steps if each.name != "window")
    assert (step.name, step.get("gen_ai.request.model"), tokens_of(step)) == ("encode", name, (20, 0))


def test_a_diffusion_pipeline_is_one_step(record):
    with record(level="ops") as run:
        import diffusers

        blocks = {
            "down_block_types": ["DownBlock2D"],
            "up_block_types": ["UpBlock2D"],
            "block_out_channels": [32],
        }
        unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        for passes in (1, 3):
            pipeline(num_inference_steps=passes, output_type="np")
    one, three = (each for each in run.steps if each.name != "window")
    assert (one.name, one.get("gen_ai.request.model")) == ("generate", "DDPMPipeline")
    assert len(three.find("aten::conv2d")) == 3 * len(one.find("aten::conv2d")) > 0


def provide(monkeypatch, name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)


def batch_of(step):
    units = ("prefill_requests", "prefill_tokens", "decode_requests", "decode_tokens")
    return [step.get(f"otelprof.work.{unit}") for unit in units]


def test_an_iteration_of_vllm_ends_with_its_sampling(record, monkeypatch):
    class Worker:
        def __init__(self):
            self.model, self.model_config = torch.nn.Linear(4, 4), Fields(model="org/model")

        @torch.inference_mode()
        def execute_model(self, output):
            self.model(torch.ones(4))

        def sample_tokens(self, grammar):
            return torch.ones(4).argmax()

    def scheduled(new, returning, **tokens):
        cached = Fields(req_ids=list(returning), num_output_tokens=list(returning.values()))
        return Fields(
            scheduled_new_reqs=[Fields(req_id=each) for each in new],
            scheduled_cached_reqs=cached,
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=sum(tokens.values()),
        )

    provide(monkeypatch, "vllm.v1.worker.gpu_worker", Worker=Worker)
    with record(level="ops") as run:
        worker = Worker()
        for output in (
            scheduled("", {}),
            scheduled("a", {"b": 0, "c": 3}, a=7, b=2, c=1),
            scheduled("", {"c": 4}, c=1),
        ):
            worker.execute_model(output)
            worker.sample_tokens(None)
    steps = [each for each in run.steps if each.name != "window"]
    assert [(step.name, phases_of(step), batch_of(step)) for step in steps] == [
        ("iteration", ["prefill"], [2, 9, 1, 1]),
        ("iteration", ["decode"], [0, 0, 1, 1]),
    ]
    assert {(step.get("gen_ai.request.model"), len(step.find("aten::argmax"))) for step in steps} == {
        ("org/model", 1)
    }


def test_an_iteration_of_sglang_ends_with_its_own_result_when_launches_overlap(record, monkeypatch):
    class Scheduler:
        def run_batch(self, batch):
            return Fields(wait=batch.wait)

        def process_batch_result(self, batch, result):
            result.wait()

    modes = enum.IntEnum("ForwardMode", "EXTEND DECODE MIXED")
    provide(monkeypatch, "sglang.srt.managers.scheduler", Scheduler=Scheduler)
    mixed = Fields(
        forward_mode=modes.MIXED,
        reqs="abc",
        decoding_reqs="c",
        extend_num_tokens=10,
        wait=torch.ones(2).argmin,
    )
    decode = Fields(forward_mode=modes.DECODE, reqs="abc", wait=torch.ones(2).prod)
    with record(level="ops") as run:
        scheduler = Scheduler()
        for result in [scheduler.run_batch(mixed), scheduler.run_batch(decode)]:
            scheduler.process_batch_result(None, result)
    first, second = named(run, "iteration")
    assert (batch_of(first), len(first.find("aten::argmin")), first.find("aten::prod")) == (
        [2, 9, 1, 1],
        1,
        [],
    )
    assert (batch_of(second), phases_of(second), len(second.find("aten::prod"))) == (
        [0, 0, 3, 3],
        ["decode"],
        1,
    )


def test_a_missing_seam_costs_only_its_engine(record, monkeypatch, capfd):
    monkeypatch.delenv("OTELPROF_STRICT")
    provide(monkeypatch, "sglang.srt.managers.scheduler", Scheduler=type("Scheduler", (), {}))
    with record() as run, torch.no_grad():
        torch.nn.Linear(4, 4)(torch.ones(4))
    assert "the hook on sglang.srt.managers.scheduler is off" in capfd.readouterr().err
    assert len(named(run, "infer")) == 1
