"""Attaches an exception to a step.

The `traceback` module is not used to format it, because that catches whatever a signal handler raises
meanwhile.
"""

import functools
import linecache
import tokenize
import traceback

from otelprof import _native
from otelprof.core import log, signals

_MAX_CHAIN = 8
_MAX_FRAMES = 64


# What tells the last exception again. To hold it would keep its frames and their tensors.
_last: list[tuple[int, str]] = []


def record(step_id: int, error: BaseException | None, unless_known: bool = False) -> bool:
    """False if there is no exception, or it is a way of leaving on purpose."""
    # `torch.multiprocessing.spawn` reports a child's exception and then calls `sys.exit(1)`.
    if isinstance(error, SystemExit) and error.code is not None:
        error = error.__context__ if error.code != 0 else None
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        return False
    if _is_clients_fault(error):
        return False
    with log.contained("reporting this failure"):
        message = _message_of(error)
        if not (unless_known and _last == [(id(error), message)]):
            _last[:] = [(id(error), message)]
            _native.fail_step(step_id, _type_of(error), message, _format(error))
    return True


def _is_clients_fault(error: Exception) -> bool:
    """Web frameworks answer with a status such as 404 by raising. OpenTelemetry counts that as no error."""
    names = {each.__name__ for each in type(error).__mro__}
    if "HTTPException" in names:
        with signals.suppress(Exception):
            return int(getattr(error, "status_code", None) or getattr(error, "code", None) or 500) < 500
    return "Http404" in names


def _type_of(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")


def _message_of(error: BaseException) -> str:
    with signals.suppress(Exception):
        return str(error)
    return "<exception str() failed>"


def _format(error: BaseException, depth: int = 1) -> str:
    text = ""
    if error.__cause__ is not None and depth < _MAX_CHAIN:
        text = _format(error.__cause__, depth + 1)
        text += "\nThe above exception was the direct cause of the following exception:\n\n"
    elif error.__context__ is not None and not error.__suppress_context__ and depth < _MAX_CHAIN:
        text = _format(error.__context__, depth + 1)
        text += "\nDuring handling of the above exception, another exception occurred:\n\n"
    text += "Traceback (most recent call last):\n"
    for frame, line in list(traceback.walk_tb(error.__traceback__))[-_MAX_FRAMES:]:
        file = frame.f_code.co_filename
        text += f'  File "{file}", line {line}, in {frame.f_code.co_name}\n'
        text += f"    {source}\n" if (source := _source(file, line or 0)) else ""
    return f"{text}{_type_of(error)}: {_message_of(error)}\n"


@functools.lru_cache(maxsize=1024)
def _source(file: str, line: int) -> str:
    with signals.suppress(Exception):
        # Notebooks keep their cells there.
        if file in linecache.cache:
            return linecache.getline(file, line).strip()
        with tokenize.open(file) as source:
            return source.readlines()[line - 1].strip()
    return ""
