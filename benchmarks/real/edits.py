"""Edits that several programs share.

Those of `GENERAL` change one of torch's defaults, so any program can be tried with them.
"""

import functools
import gc

import torch
from torch.nn import functional

from benchmarks.real.program import Edit

# The advice that an edit follows if it does a dataset's work ahead of time.
PREPARE_ONCE = r"(?i)prepare (the samples|them) once"

# Each driver makes these in its own way.
GROUP_BY_LENGTH = Edit("group_by_length", ("padding",))
NO_CHECKPOINTING = Edit("no_checkpointing", ("no_checkpointing",), advice=r"checkpointing")
BATCH = Edit("batch", ("batch", "larger_batch"), advice=r"(?i)larger batch|\bbatch (the|several|more)")

FUSED_OPTIMIZER = Edit("fused_optimizer", ("fused_optimizer",), advice=r"fused=True")
WORKERS = Edit("workers", advice=r"num_workers|(?i:add|use) \w+ (more )?worker", needs_core=True)
CHANNELS_LAST = Edit(
    "channels_last",
    ("channels_last",),
    advice=r"channels_last",
    place=r"convolution|conv\dd|_pool\dd|batch_norm",
)
NO_VALIDATION = Edit(
    "no_validation", ("no_validation",), advice=r"validate_args", place=r"_validate_sample|distribution\.py"
)
DROPOUT_BY_RAND = Edit("dropout_by_rand", advice=r"rand_like", place=r"bernoulli|dropout")
NO_ATTENTION_DROPOUT = Edit(
    "no_attention_dropout", advice=r"(?i)attention.*dropout", place=r"bernoulli|attention"
)
COMPILE = Edit("compile", ("fuse_elementwise", "compile"), advice=r"torch\.compile(?! and CUDA graphs)")
GC_FREEZE = Edit("gc_freeze", ("gc",), advice=r"gc\.freeze")


def _override(owner, name, **keywords):
    original = getattr(owner, name)

    @functools.wraps(original)
    def overridden(*arguments, **given):
        return original(*arguments, **given | keywords)

    setattr(owner, name, overridden)


def _fuse_optimizers():
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        _override(optimizer, "__init__", fused=True, foreach=None)


def _add_a_worker():
    _override(torch.utils.data.DataLoader, "__init__", num_workers=1, persistent_workers=True)


def _store_channels_last():
    """A convolution whose weight is channels-last gives its output that layout too."""

    def convert(module, name, parameter):
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        if isinstance(module, torch.nn.modules.conv._ConvNd) and parameter.dim() in layouts:
            parameter.data = parameter.data.to(memory_format=layouts[parameter.dim()])

    torch.nn.modules.module.register_module_parameter_registration_hook(convert)


def _draw_dropout_by_rand():
    def dropout(input, p=0.5, training=True, inplace=False):
        return input * torch.rand_like(input).ge_(p).div_(1 - p) if training and p else input

    functional.dropout = dropout


def _drop_attention_dropout():
    attend = functional.scaled_dot_product_attention

    def without_dropout(query, key, value, attn_mask=None, dropout_p=0.0, *arguments, **keywords):
        return attend(query, key, value, attn_mask, 0.0, *arguments, **keywords)

    functional.scaled_dot_product_attention = without_dropout


def _compile_models():
    """Compiles each module that the job calls from outside any other."""

    def call(module, *arguments, **keywords):
        if torch.compiler.is_compiling() or running:
            return module._call_impl(*arguments, **keywords)
        if module._compiled_call_impl is None:
            module.compile()
        running.append(module)
        try:
            return module._compiled_call_impl(*arguments, **keywords)
        finally:
            running.pop()

    running = []
    torch.nn.Module.__call__ = call


GENERAL = {
    FUSED_OPTIMIZER: _fuse_optimizers,
    WORKERS: _add_a_worker,
    CHANNELS_LAST: _store_channels_last,
    NO_VALIDATION: functools.partial(torch.distributions.Distribution.set_default_validate_args, False),
    DROPOUT_BY_RAND: _draw_dropout_by_rand,
    NO_ATTENTION_DROPOUT: _drop_attention_dropout,
    COMPILE: _compile_models,
    GC_FREEZE: gc.freeze,
}
