"""A `DataLoader`'s epochs, its workers, and the padding in its batches."""

import contextlib
import functools
from typing import Any

from torch.utils.data import DataLoader, dataloader

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Around, Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    # A loader with persistent workers calls this only once.
    undo.enter_context(patched(DataLoader, "_get_iterator", functools.partial(_begin_epoch, target)))
    with log.contained("counting padding"):
        undo.enter_context(patched(dataloader._BaseDataLoaderIter, "__next__", _native.FETCH_HOOK))


def _begin_epoch(target: Target, loader: Any) -> Around:
    workers = getattr(loader, "num_workers", 0)
    # Starting workers is waiting for data, but torch's range covers only the fetches.
    with _native.PhaseBlock("data") if workers > 0 else contextlib.nullcontext():
        iterator, error = yield
    if error is not None:
        return
    _native.note_loader(iterator, workers)
    with log.contained("sampling the DataLoader's workers"):
        for worker in getattr(iterator, "_workers", ()):
            target.interpreter.add_loader_worker(worker.pid, worker._popen.method == "fork")
