"""Kinds of job on two ranks, each with a simulated GPU."""

import sys
from unittest import mock

import gpu
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from loops.on_gpu import Trainer, run


def train(truth, wrap, transfer_us):
    trainer = Trainer(truth, layers=4, wrap=wrap, width=1024)
    gpu.set_times(50, 12_000 + 6000 * dist.get_rank() * (transfer_us == 0))
    gpu.set_transfer(transfer_us)
    for _ in truth.each():
        trainer.step().item()


def replicated(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)


def ddp(truth):
    train(truth, replicated, 15_000)


def ddp_with_a_slower_rank(truth):
    train(truth, replicated, 0)


def fsdp2(truth):
    def sharded(model):
        for layer in model:
            fully_shard(layer)
        return fully_shard(model)

    train(truth, sharded, 300)


def zero(truth, stage):
    import deepspeed

    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(2))).cuda()
    groups = [{"params": [each for each in model.parameters() if each.ndim == ndim]} for ndim in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5},
    }
    # DeepSpeed formats its parameters, which needs the result of a kernel. The simulator computes none.
    with mock.patch.object(nn.Parameter, "__repr__", object.__repr__):
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
    truth.device = engine.device.index
    gpu.set_times(10, 15_000)
    gpu.set_transfer(10)
    for _ in truth.each():
        for _ in range(2):
            with truth.phase("forward"):
                loss = engine(torch.zeros(8, 64, device="cuda")).square().mean()
            with truth.phase("backward"):
                engine.backward(loss)
            with truth.phase("optimizer"):
                engine.step()
    assert engine.global_steps == truth.steps


def zero_1(truth):
    zero(truth, 1)


def zero_2(truth):
    zero(truth, 2)


def zero_3(truth):
    zero(truth, 3)


def megatron(truth, stages, chunks=None):
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    class Stage(nn.Linear):
        model_type = ModelType.encoder_or_decoder
        config = TransformerConfig(
            num_layers=4,
            hidden_size=64,
            num_attention_heads=1,
            pipeline_model_parallel_size=stages,
            virtual_pipeline_model_parallel_size=chunks,
            pipeline_dtype=torch.float32,
            deallocate_pipeline_outputs=True,
        )

        def set_input_tensor(self, tensors):
            self.received = tensors[0]

        def forward(self, batch):
            with truth.phase("forward"):
                return super().forward(batch if self.received is None else self.received).clone()

    def forward_step(batches, model):
        return model(torch.zeros(4, 2, 64, device="cuda")), lambda output: (output.sum(), {})

    parallel_state.initialize_model_parallel(1, stages, chunks, create_gloo_process_groups=False)
    models = [Stage(64, 64).cuda() for _ in range(chunks or 1)]
    for number, model in enumerate(models):
        model.vp_stage = number if chunks else None
    optimizer = torch.optim.AdamW(nn.ModuleList(models).parameters())
    gpu.set_times(10, 12_000)
    gpu.set_transfer(10)
    for _ in truth.each():
        forward = truth.busy["forward"]
        with truth.phase("backward"):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[None] * len(models),
                model=models,
                num_microbatches=4,
                seq_length=4,
                micro_batch_size=2,
            )
        truth.busy["backward"] -= truth.busy["forward"] - forward
        with truth.phase("optimizer"):
            optimizer.step()
    parallel_state.destroy_model_parallel()


def megatron_without_a_pipeline(truth):
    megatron(truth, 1)


def megatron_1f1b(truth):
    megatron(truth, 2)


def megatron_interleaved(truth):
    megatron(truth, 2, 2)


if __name__ == "__main__":
    dist.init_process_group("nccl")
    run([globals()[name] for name in sys.argv[1:]], dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()
