"""When a `DataLoader` begins an epoch and when it has run out, its workers, and the padding in its
batches.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, dataloader

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, in_phase, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    # A loader with persistent workers calls this only once.
    undo.enter_context(patched(DataLoader, "_get_iterator", functools.partial(_wrap, target)))
    with log.contained("counting padding"):
        undo.enter_context(patched(dataloader._BaseDataLoaderIter, "__next__", _native.wrap_fetch))


def _wrap(target: Target, get_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # Starting workers is waiting for data, but torch's range covers only the fetches.
    get_as_data = in_phase("data", lambda loader: loader.num_workers > 0)(get_iterator)

    def get_and_notify(self: Any) -> Any:
        iterator = get_as_data(self)
        if not is_dynamo_compiling():
            with log.contained("following epochs"):
                _native.note_loader(iterator, self.num_workers)
            with log.contained("sampling the DataLoader's workers"):
                for worker in getattr(iterator, "_workers", ()):
                    target.interpreter.add_loader_worker(worker.pid, worker._popen.method == "fork")
        return iterator

    return get_and_notify
