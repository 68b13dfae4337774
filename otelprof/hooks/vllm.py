"""An iteration of vLLM is its worker's `execute_model`, and then `sample_tokens` if that gave no result."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from otelprof.hooks.iterations import Batch, Iterations, note_engine_thread
from otelprof.hooks.patch import Around, Target, patched, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("vllm.v1.worker.gpu_worker", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, module: ModuleType) -> None:
    iterations = Iterations(target)
    # In older releases, `execute_model` samples too.
    samples_apart = hasattr(module.Worker, "sample_tokens")

    def execute(worker: object, scheduler_output: Any, *_: object, **__: object) -> Around:
        iterations.begin(worker, _batch_of(scheduler_output))
        result, error = yield
        if error is not None or result is not None or not samples_apart:
            iterations.end(error)

    def sample(*_: object, **__: object) -> Around:
        _result, error = yield
        iterations.end(error)

    undo.enter_context(patched(module.Worker, "execute_model", execute))
    if samples_apart:
        undo.enter_context(patched(module.Worker, "sample_tokens", sample))
    undo.enter_context(patched(module.Worker, "__init__", note_engine_thread))


def _batch_of(output: Any) -> Batch:
    scheduled, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
    prefilling = [request.req_id for request in output.scheduled_new_reqs]
    # A request that returns with no output yet is still in the middle of its prompt.
    prefilling += [
        each for each, done in zip(cached.req_ids, cached.num_output_tokens, strict=True) if not done
    ]
    tokens = sum(scheduled.get(each, 0) for each in prefilling)
    return Batch(
        len(prefilling), tokens, len(scheduled) - len(prefilling), output.total_num_scheduled_tokens - tokens
    )
