"""Changes to other packages that can be undone."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
import wrapt

from otelprof import log

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OnImport = Callable[[ModuleType], None]

# wrapt cannot take a hook back, so each module gets one for good, which looks here.
_waiting: dict[str, list[_OnImport]] = {}


def never_compiled_alone(function: _Function) -> _Function:
    """torch.compile may trace through it, but when it runs eagerly it is not taken for a new frame."""
    return _skip_frame(function, callees="DEFAULT")


def never_compiled(function: _Function) -> _Function:
    """Nor is anything that it calls."""
    return _skip_frame(function, callees="SKIP")


def _skip_frame(function: _Function, callees: str) -> _Function:
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, callees))
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@contextlib.contextmanager
def patched(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    wrapper = wrap(original)
    if isinstance(wrapper, FunctionType):
        functools.update_wrapper(never_compiled_alone(wrapper), original)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # If another tool has wrapped ours, ours stays, and does nothing while otelprof is off.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def when_imported(name: str, undo: contextlib.ExitStack, on_import: _OnImport) -> None:
    """Never imports the module: some take seconds, and most jobs do not need them all."""
    if name in sys.modules:
        on_import(sys.modules[name])
        return
    if name not in _waiting:
        _waiting[name] = []
        wrapt.register_post_import_hook(_notify, name)
    _waiting[name].append(on_import)
    undo.callback(_waiting[name].remove, on_import)


def _notify(module: ModuleType) -> None:
    for on_import in _waiting[module.__name__]:
        with log.contained(f"the hook on {module.__name__}"):
            on_import(module)
