"""Python's garbage collections."""

import contextlib
import gc

from otelprof import _native
from otelprof.hooks.patch import Target


def install(undo: contextlib.ExitStack, target: Target) -> None:
    gc.callbacks.append(_native.on_garbage_collection)
    undo.callback(_uninstall)


def _uninstall() -> None:
    with contextlib.suppress(ValueError):
        gc.callbacks.remove(_native.on_garbage_collection)
