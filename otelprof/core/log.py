"""The few lines that otelprof writes to the job's stderr."""

import contextlib
import contextvars
import functools
import io
import os
import select
import sys
from collections.abc import Callable, Iterator

from otelprof import _native
from otelprof.core import signals

_WAIT_MILLISECONDS = 1000
# In an exporter, the stderr of the process that this thread works for.
_stream: contextvars.ContextVar[io.FileIO | None] = contextvars.ContextVar("otelprof.stream", default=None)


def _write(line: str) -> None:
    """One unbuffered write: ranks' lines do not mix, and a fork cannot inherit a held lock."""
    # Once stderr has been closed, a file of the job's may have its number. Python's files are not
    # inheritable.
    if (stream := _stream.get()) or (sys.__stderr__ is not None and os.get_inheritable(2)):
        # A pipe that is full would block the write, and one that is broken would raise SIGPIPE.
        descriptor, stderr = stream.fileno() if stream else 2, select.poll()
        stderr.register(descriptor, select.POLLOUT)
        if stderr.poll(_WAIT_MILLISECONDS) == [(descriptor, select.POLLOUT)]:
            os.write(descriptor, f"{line}\n".encode())


_said: set[str] = set()
_shows: list[Callable[[str], object]] = [_write]


def printable(text: str) -> str:
    """Escape what a terminal would obey: step names and exception messages are the user's text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    with signals.suppress(OSError):
        _shows[-1](f"otelprof: {printable(message)}")


@contextlib.contextmanager
def shown_by(show: Callable[[str], object]) -> Iterator[None]:
    """For a command that is drawing on the terminal."""
    _shows.append(show)
    try:
        yield
    finally:
        _shows.pop()


@contextlib.contextmanager
def written_to(stream: io.FileIO) -> Iterator[None]:
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def say_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        say(message)


def skip_topic(topic: str) -> None:
    _said.add(topic)


def forget_topics() -> None:
    _said.clear()


def contain(part: str, error: BaseException) -> bool:
    """Reports a fault of otelprof's. False if the exception must go on to the job."""
    if signals.is_the_jobs(error):
        return False
    say_once(part, f"internal error; {part} is off, and the job runs on ({error!r})")
    return os.environ.get("OTELPROF_STRICT") != "1"


# `with contained(part):` keeps a bug of ours from the job. With `OTELPROF_STRICT=1`, as in the tests, it is
# raised.
contained = functools.partial(_native.Guard, contain)
# `with timed():` only counts its block as a cost to the job, which `contained` does too.
timed = functools.partial(_native.Guard, lambda subject, error: False, None)
