"""`encode` of sentence-transformers, and `predict` of its rerankers. Each call is one step."""

import contextlib
import functools
from types import ModuleType

import torch

from otelprof import _native
from otelprof.hooks import batches
from otelprof.hooks.model_steps import as_step
from otelprof.hooks.patch import Around, Target, patched, when_imported

_METHODS = {"SentenceTransformer": "encode", "SparseEncoder": "encode", "CrossEncoder": "predict"}


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("sentence_transformers", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, module: ModuleType) -> None:
    tokenizing = set()
    for name, method in _METHODS.items():
        if model_class := getattr(module, name, None):
            undo.enter_context(
                patched(model_class, method, as_step(target, "encode", scales_with_inputs=True))
            )
            # Older releases have only `tokenize`.
            prepare = "preprocess" if hasattr(model_class, "preprocess") else "tokenize"
            tokenizing |= {(each, prepare) for each in model_class.__mro__ if prepare in vars(each)}
    for owner, prepare in tokenizing:
        # An override calls the method of its base class, which must not count the tokens again.
        if not any(other is not owner and issubclass(owner, other) for other, _ in tokenizing):
            undo.enter_context(patched(owner, prepare, _count_tokens))


def _count_tokens(*_: object, **__: object) -> Around:
    features, _error = yield
    ids = batches.members_of(features).get("input_ids")
    if isinstance(ids, torch.Tensor) and (step := _native.running_step()) and not _native.thread_trains():
        with torch._C.DisableTorchFunction():
            tokens = ids.numel()
        _native.note_tokens(step, tokens, 0, 0, 0)
        _native.count_work("input_tokens", tokens, True)
