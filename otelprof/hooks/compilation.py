"""Compilation by torch.compile, which opens no range of its own."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, patched, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("torch._dynamo", undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, dynamo: ModuleType) -> None:
    # `torch._dynamo.reset()` clears the registered callbacks, so wrap the calls that run them.
    handler = type(dynamo.callback_handler)
    undo.enter_context(patched(handler, "run_start_callbacks", functools.partial(_wrap_start, dynamo)))
    undo.enter_context(patched(handler, "run_end_callbacks", _wrap_end))


def _wrap_start(dynamo: ModuleType, run: Callable[..., None]) -> Callable[..., None]:
    def begin_compilation(*args: Any) -> None:
        _native.begin_phase("compile")
        with log.contained("the reason for recompiling"):
            context = dynamo.utils.get_metrics_context()
            if reason := context.in_progress() and context._metrics.get("recompile_reason"):
                # As in `0/0: tensor 'x' size mismatch at index 0. expected 8, actual 4  # source`
                _native.note_range(
                    reason.splitlines()[0].split(": ", 1)[-1].partition("  #")[0].strip()[:300]
                )
        run(*args)

    return begin_compilation


def _wrap_end(run: Callable[..., None]) -> Callable[..., None]:
    def end_compilation(*args: Any) -> None:
        _native.end_phase("compile")
        run(*args)

    return end_compilation
