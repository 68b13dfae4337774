"""What `otelprof.step` and `otelprof.phase` share: both decorate functions, coroutines and generators."""

import abc
import contextlib
import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from otelprof._native import Turn
from otelprof.runtime.lifecycle import THIS_PROCESS

if TYPE_CHECKING:
    from otelprof.runtime.session import Session

_Function = TypeVar("_Function", bound=Callable[..., Any])


def recording() -> "Session | None":
    """Inside a function that torch.compile traces, a native call would break its graph."""
    session = THIS_PROCESS.session
    return None if session is None or not session.is_live or session.is_being_traced() else session


class Run(Protocol):
    """One run of what is marked. It is running when it is made."""

    def switch(self, turn: Turn) -> None: ...
    def end(self, error: BaseException | None) -> None: ...


class Marker(abc.ABC):
    @abc.abstractmethod
    def _begin(self) -> Run | None:
        """`None` while otelprof is off."""

    @abc.abstractmethod
    def _fresh(self) -> contextlib.AbstractContextManager[None]:
        """A like marker, which no other thread is inside."""

    def __call__(self, function: _Function) -> _Function:
        if inspect.isasyncgenfunction(function):
            wrapper = self._wrap_async_generator(function)
        elif inspect.iscoroutinefunction(function):
            wrapper = self._wrap_coroutine(function)
        elif inspect.isgeneratorfunction(function):
            wrapper = self._wrap_generator(function)
        else:
            wrapper = self._wrap_function(function)
        return cast(_Function, functools.wraps(function)(wrapper))

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            with self._fresh():
                return function(*args, **kwargs)

        return marked

    def _wrap_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with _Suspended(self._begin()) as own:
                return (yield from _delegate(own, function(*args, **kwargs), Turn.YIELDS))

        return marked

    def _wrap_coroutine(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def marked(*args: Any, **kwargs: Any) -> Any:
            with _Suspended(self._begin()) as own:
                return await _delegate(own, function(*args, **kwargs))

        return marked

    def _wrap_async_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def marked(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            with _Suspended(self._begin()) as own:
                generator = function(*args, **kwargs)
                turn = generator.asend(None)
                while True:
                    try:
                        value = await _delegate(own, turn)
                    except StopAsyncIteration:
                        return
                    if own is not None:
                        own.switch(Turn.YIELDS)
                    try:
                        turn = generator.asend((yield value))
                    except GeneratorExit:
                        await generator.aclose()
                        raise
                    except BaseException as error:
                        turn = generator.athrow(error)

        return marked


class _Suspended:
    """The run of a generator or coroutine, which owns its thread's time only while it is running."""

    def __init__(self, own: Run | None) -> None:
        self._own = own

    def __enter__(self) -> Run | None:
        if self._own is not None:
            self._own.switch(Turn.AWAITS)
        return self._own

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        if self._own is not None:
            self._own.end(error)


@types.coroutine
def _delegate(own: Run | None, resumable: Any, pause: Turn = Turn.AWAITS) -> Generator[Any, Any, Any]:
    """Delegate to a generator or coroutine, and tell `own` each time that it is resumed and suspended."""
    resume, value = resumable.send, None
    while True:
        if own is not None:
            own.switch(Turn.RESUMES)
        turn = Turn.AWAITS
        try:
            yielded = resume(value)
            turn = pause
        except StopIteration as done:
            return done.value
        finally:
            if own is not None:
                own.switch(turn)
        try:
            resume, value = resumable.send, (yield yielded)
        except BaseException as error:
            # Python may close a generator long after its consumer has left. That time is not the step's.
            if isinstance(error, GeneratorExit) and pause == Turn.YIELDS:
                own = None
            resume, value = resumable.throw, error
