"""The fetches of torchtitan's loader, which is not a `DataLoader`."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from otelprof import _native
from otelprof.hooks.patch import Around, Target, patched, when_imported


class _Fetches:
    def __init__(self, batches: Iterator[object]) -> None:
        self._batches = batches

    def __iter__(self) -> "_Fetches":
        return self

    def __next__(self) -> object:
        with _native.PhaseBlock("data"):
            return next(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("torchtitan.components.data.loader", undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, module: ModuleType) -> None:
    undo.enter_context(patched(module.GrainDataLoader, "__iter__", _mark_fetches))


def _mark_fetches(loader: object) -> Around:
    batches, _error = yield
    return _Fetches(batches)
