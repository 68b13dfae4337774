"""Reads pickles that hold only plain values. No class or function is ever looked up, so no code can run."""

import contextlib
import gc
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from otelprof import _native
from otelprof.ingest import bounded
from otelprof.tables.run import NoRun

# Reading one takes about ten times as much memory.
MAX_BYTES = 2**30
MARK = b"\x80"


class _Plain(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would call {module}.{name}, and only plain values are read")


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """A large pickle makes millions of objects, none of which is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@gc_paused()
def read(path: Path) -> Any:
    """The result is safe to walk whole, provided that each list under the key `frames` is walked only once.

    `native/sources/pickle/limits.h` says why.
    """
    try:
        content = bounded.read_whole(path, MAX_BYTES)
        _native.check_pickle_limits(content)
        # The unpickler reads ahead only from a file that it can peek into.
        return _Plain(io.BufferedReader(io.BytesIO(content))).load()
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        raise NoRun(f"{path} cannot be read: {str(error) or type(error).__name__}") from None
