"""When a person, and not the job, decides what runs next."""

import contextlib
import functools
from types import CodeType, ModuleType

from otelprof import _native
from otelprof.core import signals
from otelprof.hooks.patch import Target, when_imported
from otelprof.hooks.training_loops import loops_in


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("IPython", undo, functools.partial(_watch_cells, undo))


def _watch_cells(undo: contextlib.ExitStack, ipython: ModuleType) -> None:
    def after_cell(result: object) -> None:
        _native.go_idle()

    def unregister() -> None:
        with signals.suppress(ValueError):
            shell.events.unregister("post_run_cell", after_cell)

    if (shell := ipython.get_ipython()) is not None:
        shell.events.register("post_run_cell", after_cell)
        undo.callback(unregister)


def lines_outside_loops(script: CodeType) -> list[int]:
    """A script that waits at one of these is between two stretches of training, as a notebook is."""
    loops = loops_in(script)
    starts = [(offset, line) for offset, _, line in script.co_lines() if line is not None]
    inside = {line for offset, line in starts if any(offset in loop for loop in loops)}
    return sorted({line for _, line in starts} - inside)
