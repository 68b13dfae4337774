"""An exception can arrive between any two instructions, ours too: from a signal handler, or another thread.

It is the job's, and is never caught. This is the one place that tells it from a fault of otelprof's.
"""

import dis
import functools
import signal
import traceback
from types import FrameType, FunctionType

from otelprof import _native

_RAISE_STATEMENTS = {dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"]}


def is_the_jobs(error: BaseException) -> bool:
    return not isinstance(error, Exception) or _was_sent(error) or _came_from_handler(error)


def _was_sent(error: Exception) -> bool:
    """`PyThreadState_SetAsyncExc` takes a class, which Python calls with no arguments.

    So no statement raised the exception, and it lacks the message that a failed operation would give it.
    """
    stack = error.__traceback__
    while stack is not None and stack.tb_next is not None:
        stack = stack.tb_next
    if stack is None or stack.tb_frame.f_code.co_code[stack.tb_lasti] in _RAISE_STATEMENTS:
        return False
    if isinstance(make := type(error).__init__, FunctionType):
        return make.__code__.co_argcount - len(make.__defaults__ or ()) <= 1
    # Python itself gives these two no message.
    return not error.args and type(error) not in (MemoryError, StopIteration)


def _came_from_handler(error: Exception) -> bool:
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


def _swallow(kind: type[Exception], error: BaseException) -> bool:
    if not isinstance(error, kind) or is_the_jobs(error):
        return False
    # Reading the frames' variables has put the error among them, and that cycle would keep them alive.
    error.__traceback__ = None
    return True


# `with suppress(OSError):` is as in contextlib, but lets the job's exceptions pass.
suppress = functools.partial(_native.Guard, _swallow)
