"""Changes to other packages that can be undone."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from otelprof import _native
from otelprof.core import imports, log, signals
from otelprof.core.context import SpanContext

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Target:
    """What the hooks report to."""

    engine: _native.Engine
    interpreter: _native.Interpreter
    # For when the process may have learnt its rank.
    identify: Callable[[], None]
    # Takes a setting that slows the job, and whether it is on.
    note_setting: Callable[[str, bool], None]
    # Takes new values for fields of the process's `Identity`.
    note: Callable[..., None]
    parent_span: Callable[[], SpanContext | None]
    # Attaches an exception to the step with this id.
    fail: Callable[[int, BaseException | None], object]


def never_compiled_alone(function: _Function) -> _Function:
    """torch.compile may trace through this function, but never starts a compilation at it."""
    return _skip_frame(function, callees="DEFAULT")


def never_compiled(function: _Function) -> _Function:
    """torch.compile compiles neither this function nor anything that it calls."""
    return _skip_frame(function, callees="SKIP")


def _skip_frame(function: _Function, callees: str) -> _Function:
    with log.contained("hiding otelprof's hooks from torch.compile"):
        frames = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def copy_metadata(wrapper: Any, original: Callable[..., Any]) -> None:
    functools.update_wrapper(wrapper, original)
    # `inspect.getfullargspec` does not follow `__wrapped__`. Some built-in functions have no signature.
    with signals.suppress(ValueError):
        wrapper.__signature__ = inspect.signature(original)


def in_phase(phase: str, applies: Callable[..., bool] | None = None) -> Callable[[Any], Any]:
    """For `patched`: each call is this phase, if `applies` says so of its first argument."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_in_phase(*args: Any, **kwargs: Any) -> Any:
            is_phase = not is_dynamo_compiling()
            if is_phase and applies is not None:
                is_phase = False
                with log.contained(f"timing the {phase} phase"):
                    is_phase = applies(args[0])
            if not is_phase:
                return function(*args, **kwargs)
            with _native.PhaseBlock(phase):
                return function(*args, **kwargs)

        return call_in_phase

    return wrap


def observed_by(part: str, observe: Callable[..., None]) -> Callable[[Any], Any]:
    """For `patched`: `observe` is given each call's arguments first."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def observe_and_call(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                with log.contained(part):
                    observe(*args, **kwargs)
            return function(*args, **kwargs)

        return observe_and_call

    return wrap


def _stored(owner: object, name: str) -> Any:
    """`getattr` alone would unwrap the method of a pybind11 class."""
    return vars(owner).get(name) or getattr(owner, name)


@contextlib.contextmanager
def patched(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = _stored(owner, name)
    wrapper = wrap(original)
    if isinstance(wrapper, FunctionType):
        copy_metadata(never_compiled_alone(wrapper), original)
        if isinstance(owner, ModuleType):
            # Pickle finds a function by its module and name.
            wrapper.__module__ = owner.__name__
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # If another tool has wrapped ours, ours stays, and does nothing while otelprof is off.
        if _stored(owner, name) is wrapper:
            setattr(owner, name, original)


def when_imported(name: str, undo: contextlib.ExitStack, on_import: Callable[[ModuleType], None]) -> None:
    """Never imports the module: some take seconds, and most jobs do not need them all."""

    def contained(module: ModuleType) -> None:
        with log.contained(f"the hook on {name}"):
            on_import(module)

    undo.callback(imports.when_imported(name, contained))
