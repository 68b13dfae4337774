"""An iteration of SGLang lasts until the scheduler has processed its batch's result.

`run_batch` only launches a batch, and may do so while the one before still runs. So an iteration begins
with its launch or with the end of the one before, whichever is later.
"""

import collections
import contextlib
import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from otelprof.hooks.iterations import Batch, Iterations, note_engine_thread
from otelprof.hooks.patch import Around, Target, patched, when_imported

# A stage of a pipeline has a few batches under way.
_MAX_LAUNCHED = 64


@dataclass
class _Launched:
    batch: Batch
    # The id of what `run_batch` returned.
    result: int = 0


class _Scheduler:
    def __init__(self, target: Target) -> None:
        self._iterations = Iterations(target)
        # The first is the open iteration.
        self._launched: collections.deque[_Launched] = collections.deque()

    def run_batch(self, scheduler: object, batch: Any, *_: object, **__: object) -> Around:
        launched = _Launched(_batch_of(batch))
        self._launch(scheduler, launched)
        result, error = yield
        launched.result = id(result)
        if error is not None:
            self._fail(error)

    def process_result(
        self, scheduler: object, batch: object, result: object, *_: object, **__: object
    ) -> Around:
        _processed, error = yield
        if error is not None:
            self._fail(error)
            return
        results = [launched.result for launched in self._launched]
        # A later stage of a pipeline sends the result, which is then another object.
        self._finish(scheduler, results.index(id(result)) + 1 if id(result) in results else 1)

    def note_idle(self, scheduler: object, *_: object, **__: object) -> None:
        self._finish(scheduler, len(self._launched))

    def _fail(self, error: BaseException) -> None:
        self._launched.clear()
        self._iterations.end(error)

    def _launch(self, scheduler: object, launched: _Launched) -> None:
        self._launched.append(launched)
        if len(self._launched) == 1:
            self._iterations.begin(scheduler, launched.batch)
        elif len(self._launched) > _MAX_LAUNCHED:
            self._finish(scheduler, 1)

    def _finish(self, scheduler: object, count: int) -> None:
        for _ in range(min(count, len(self._launched))):
            self._launched.popleft()
        self._iterations.begin(scheduler, self._launched[0].batch if self._launched else Batch())


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("sglang.srt.managers.scheduler", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, module: ModuleType) -> None:
    own, scheduler = _Scheduler(target), module.Scheduler
    # In this order, no iteration begins if the seam that ends it is missing.
    undo.enter_context(patched(scheduler, "process_batch_result", own.process_result))
    undo.enter_context(patched(scheduler, "run_batch", own.run_batch))
    undo.enter_context(patched(scheduler, "__init__", note_engine_thread))
    if hasattr(scheduler, "on_idle"):
        undo.enter_context(patched(scheduler, "on_idle", own.note_idle))


def _batch_of(batch: Any) -> Batch:
    mode, requests = batch.forward_mode.name, len(batch.reqs)
    if mode in ("DECODE", "TARGET_VERIFY"):
        return Batch(decode_requests=requests, decode_tokens=requests)
    if mode not in ("EXTEND", "MIXED"):
        return Batch()
    decoding = len(batch.decoding_reqs or ())
    return Batch(requests - decoding, max((batch.extend_num_tokens or 0) - decoding, 0), decoding, decoding)
