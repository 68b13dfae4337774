"""The few lines that otelprof writes to the job's stderr."""

import contextlib
import os
from collections.abc import Callable, Iterator

_said: set[str] = set()
# One unbuffered write: ranks' lines do not mix, and a fork cannot inherit a held lock.
_shows: list[Callable[[str], object]] = [lambda line: os.write(2, f"{line}\n".encode())]


def printable(text: str) -> str:
    """Escape what a terminal would obey: step names and exception messages are the user's text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        _shows[-1](f"otelprof: {printable(message)}")


@contextlib.contextmanager
def shown_by(show: Callable[[str], object]) -> Iterator[None]:
    """For a command that is drawing on the terminal."""
    _shows.append(show)
    try:
        yield
    finally:
        _shows.pop()


def say_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        say(message)


def forget_topics() -> None:
    _said.clear()


@contextlib.contextmanager
def contained(part: str) -> Iterator[None]:
    """Keep a bug of ours from the job. With `OTELPROF_STRICT=1`, as in the tests, it is raised."""
    try:
        yield
    except Exception as error:
        say_once(part, f"internal error; {part} is off, and the job runs on ({error!r})")
        if os.environ.get("OTELPROF_STRICT") == "1":
            raise
