"""A signal handler runs between any two instructions, ours too.

What it raises is the job's, and is never caught.
"""

import contextlib
import signal
import traceback
from collections.abc import Iterator
from types import FrameType


def came_from_handler(error: BaseException) -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code in codes or _was_given_its_caller(frame) for frame in frames)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. This finds one that has since been replaced."""
    given = (
        each for value in frame.f_locals.values() for each in (value if type(value) is tuple else (value,))
    )
    return frame.f_back is not None and any(each is frame.f_back for each in given)


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        if came_from_handler(error):
            raise
        # Reading the frames' variables has put the error among them, and that cycle would keep them alive.
        error.__traceback__ = None
