"""Saving checkpoints. These are the innermost calls, so `from torch import save` is covered too."""

import collections
import contextlib
import functools
import threading
from types import ModuleType

import torch

from otelprof import _native
from otelprof.core import signals
from otelprof.hooks.patch import Around, Target, patched, when_imported

# A module, and the path to a function in it.
_SAVERS = (
    ("torch.serialization", "_save"),
    ("safetensors.torch", "serialize_file"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
    # A trainer's own routine writes more than torch's call in it does.
    ("transformers.trainer", "Trainer._save_checkpoint"),
    ("lightning.pytorch", "Trainer.save_checkpoint"),
    ("pytorch_lightning", "Trainer.save_checkpoint"),
)
_CHECKPOINTS_KEPT = 9


def install(undo: contextlib.ExitStack, target: Target) -> None:
    saves = _Saves(target)

    def patch(path: str, module: ModuleType) -> None:
        *owners, name = path.split(".")
        undo.enter_context(patched(functools.reduce(getattr, owners, module), name, saves.follow))

    for module, path in _SAVERS:
        when_imported(module, undo, functools.partial(patch, path))
    # Replacing a large file, and closing the new one, can take as long as writing it.
    writer = torch.serialization._open_zipfile_writer_file
    undo.enter_context(patched(writer, "__exit__", _after_closing))
    undo.enter_context(patched(writer, "__init__", _before_opening))


def _before_opening(*_: object, **__: object) -> Around:
    _native.begin_phase("checkpoint")
    _result, error = yield
    if error is not None:
        _native.end_phase("checkpoint")


def _after_closing(*_: object, **__: object) -> Around:
    yield
    _native.end_phase("checkpoint")


def _bytes_written() -> int:
    """By the calling thread, in any format. 0 where Linux does not count them."""
    with signals.suppress(OSError), open("/proc/thread-self/io", "rb", buffering=0) as counters:
        return next((int(line[6:]) for line in counters.read().splitlines() if line.startswith(b"wchar:")), 0)
    return 0


class _Saves:
    """All that is saved within one step is one checkpoint."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._saving_threads: set[int] = set()
        self._step: int | None = None
        self._sizes: collections.deque[int] = collections.deque(maxlen=_CHECKPOINTS_KEPT)
        self._noted = 0

    def follow(self, *_: object, **__: object) -> Around:
        thread = threading.get_ident()
        is_outermost = thread not in self._saving_threads
        before = _bytes_written() if is_outermost else 0
        try:
            self._saving_threads.add(thread)
            with _native.PhaseBlock("checkpoint"):
                _result, error = yield
        finally:
            if is_outermost:
                self._saving_threads.discard(thread)
        if is_outermost and error is None and (written := _bytes_written() - before) > 0:
            self._add(written)

    def _add(self, written: int) -> None:
        step = self._target.engine.completed_steps() or 0
        if step != self._step:
            self._step = step
            self._sizes.append(0)
        self._sizes[-1] += written
        if (median := sorted(self._sizes)[len(self._sizes) // 2]) != self._noted:
            self._noted = median
            self._target.note(checkpoint_bytes=median)
