"""Reads pickles that hold only plain values. No class or function is ever looked up, so no code can run."""

import gc
import pickle
from pathlib import Path
from typing import Any, NoReturn

from otelprof.model.run import NoRun

# Reading one takes about ten times as much memory.
MAX_BYTES = 2**30
MARK = b"\x80"


class _Plain(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would call {module}.{name}, and only plain values are read")


def read(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise NoRun(f"{path} cannot be read: it is over the limit of {MAX_BYTES >> 30} GiB for a pickle")
    was_enabled = gc.isenabled()
    # It makes millions of objects, none of which is garbage.
    gc.disable()
    try:
        with open(path, "rb") as file:
            return _Plain(file).load()
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        cause = "it is cut short" if isinstance(error, EOFError) else str(error) or type(error).__name__
        raise NoRun(f"{path} cannot be read: {cause}") from None
    finally:
        if was_enabled:
            gc.enable()
