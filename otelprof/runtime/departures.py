"""`os.exec*` and `os._exit` end a program without running `atexit`, so its last steps are published first."""

import contextlib
import os
from collections.abc import Callable

from otelprof import _native
from otelprof.core import signals
from otelprof.hooks.patch import Around, patched


def install(
    undo: contextlib.ExitStack, announce: Callable[[_native.Departure], None], is_forked: Callable[[], bool]
) -> None:
    """`announce` is told `NONE` if the program runs on after all."""
    exit_now = os._exit

    def around_exit(status: object) -> Around:
        if not isinstance(status, int):
            return
        try:
            # A forked child has no other way to end without running its parent's code.
            has_finished = status == 0 and is_forked()
            announce(_native.Departure.FINISHES if has_finished else _native.Departure.DIES)
        except BaseException:
            # An exception from a signal handler must not keep the process alive.
            exit_now(status)
        yield
        announce(_native.Departure.NONE)

    def around_exec(path: object, *_: object, **__: object) -> Around:
        if not _exists(path):
            return
        try:
            announce(_native.Departure.FINISHES)
            yield
        finally:
            announce(_native.Departure.NONE)

    undo.enter_context(patched(os, "_exit", around_exit))
    # The other `exec` functions call these two.
    for name in ("execv", "execve"):
        takes_descriptor = getattr(os, name) in os.supports_fd
        undo.enter_context(patched(os, name, around_exec))
        if takes_descriptor:
            os.supports_fd.add(getattr(os, name))
            undo.callback(os.supports_fd.discard, getattr(os, name))


def _exists(path: object) -> bool:
    """`os.execvp` tries each folder of `PATH` in turn."""
    with signals.suppress(Exception):
        os.stat(path)  # type: ignore[arg-type]
        return True
    return False
