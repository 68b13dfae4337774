"""The names of Python's threads, for stacks that are read without the GIL."""

import contextlib
import functools
import os
import sys
import threading

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    # The layout of frames is private, so check that this frame is read correctly.
    is_right = f"line {sys._getframe().f_lineno}, in install" in target.interpreter.own_stack()
    target.interpreter.trust_layout(is_right)
    if not is_right:
        log.say_once("stacks", "Python's stacks cannot be read here, so no step or op will name its line")
    for thread in threading.enumerate():
        target.interpreter.name_thread(thread.ident or 0, str(thread.name))
    # A new thread calls this itself. `start` would return too late if that thread keeps the GIL.
    name_thread = functools.partial(_name_thread, target.interpreter, os.getpid())
    undo.enter_context(patched(threading.Thread, "_set_native_id", name_thread))


def _name_thread(interpreter: _native.Interpreter, owner: int, thread: threading.Thread) -> None:
    # Python may call this right after a fork, when a thread of the parent could have held our lock.
    if os.getpid() == owner:
        interpreter.name_thread(threading.get_ident(), str(thread.name))
