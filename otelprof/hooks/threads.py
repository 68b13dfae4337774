"""The names of Python's threads, for stacks that are read without the GIL."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    # The layout of frames is private, so check that this frame is read correctly.
    if f"line {sys._getframe().f_lineno}, in install" not in target.interpreter.own_stack():
        log.say_once(
            "stacks", "Python's stacks cannot be read here, so slow and stalled steps will name no line"
        )
    for thread in threading.enumerate():
        target.interpreter.name_thread(thread.ident or 0, str(thread.name))
    undo.enter_context(patched(threading.Thread, "start", functools.partial(_wrap_start, target.interpreter)))


def _wrap_start(
    interpreter: _native.Interpreter, start: Callable[[threading.Thread], None]
) -> Callable[[threading.Thread], None]:
    def start_and_name(self: threading.Thread) -> None:
        start(self)
        interpreter.name_thread(self.ident or 0, str(self.name))

    return start_and_name
