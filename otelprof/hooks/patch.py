"""Changes to other packages that can be undone.

A hook is called with the arguments of each call of the function that it is on, before that function runs.
A hook that is a generator also runs afterwards:

    def time_saving(state, path):
        began = time.monotonic()
        result, error = yield

The generator can yield `(args, kwargs)` to replace the arguments, and return a value to replace the result.
A hook that raises is switched off. No hook runs in code that torch.compile has traced.
"""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from otelprof import _native
from otelprof.core import imports, log
from otelprof.core.context import SpanContext

_Function = TypeVar("_Function", bound=Callable[..., Any])
# What a hook that is a generator returns.
Around = Generator[Any, tuple[Any, BaseException | None], Any]
Hook = Callable[..., Around | None]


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


def in_phase(phase: str, applies: Callable[[Any], bool] | None = None) -> Hook:
    """Each call is this phase, if `applies` says so of its first argument."""

    def mark_phase(*args: Any, **_: object) -> Around:
        if applies is None or applies(args[0]):
            with _native.PhaseBlock(phase):
                yield

    return mark_phase


@never_compiled
def _contain(part: str, error: BaseException) -> bool:
    return log.contain(part, error)


def with_hook(
    function: Callable[..., Any], hook: "Hook | _native.NativeHook", part: str
) -> Callable[..., Any]:
    """For a function that is passed on as an argument. Its hook may need `never_compiled`."""
    return _native.Patch(function, hook, functools.partial(_contain, part), {}, False)


@contextlib.contextmanager
def patched(owner: Any, name: str, hook: "Hook | _native.NativeHook") -> Iterator[None]:
    """Puts a hook on a function of a class or a module."""
    if callable(hook):
        never_compiled(getattr(hook, "func", hook))
    # Another tool's wrapper may be a descriptor, which must be read from the class before it is called.
    original, stored = getattr(owner, name), inspect.getattr_static(owner, name)
    binds = hasattr(stored, "__get__") and not isinstance(stored, staticmethod | classmethod)
    own_attributes = _attributes_for_dynamo(original)
    on_fault = functools.partial(_contain, f"the hook on {owner.__name__}.{name}")
    patch = _native.Patch(original, hook, on_fault, own_attributes, binds)
    own_attributes["__reduce_ex__"] = functools.partial(_reduce, patch, original)
    try:
        with replaced(owner, name, patch):
            yield
    finally:
        # The job may keep an alias, and another tool may have wrapped the patch.
        _native.switch_off(patch)


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: object) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if before is None:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def _reduce(patch: object, original: Any, protocol: int) -> str | tuple[Any, ...]:
    """Pickle stores a function's name, and checks that the name leads to that very object."""
    named: object = sys.modules.get(original.__module__)
    for part in original.__qualname__.split("."):
        named = getattr(named, part, None)
    if named is patch:
        return str(original.__qualname__)
    return operator.getitem, ([original if named is original or named is None else named], 0)


def _call_original(*args: Any, **kwargs: Any) -> Any:
    return _otelprof_original(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def _attributes_for_dynamo(original: Any) -> dict[str, object]:
    """Dynamo traces a patch's `__code__`, which is usually the original's.

    Its guards can read a closure or a default only from a real function. So where the original has either,
    the patch shows code that has neither, and that calls the original.
    """
    if not isinstance(original, FunctionType) or not (
        original.__closure__ or original.__defaults__ or original.__kwdefaults__
    ):
        return {}
    # Dynamo decides by a function's file whether to trace it, and `inspect` finds the source there.
    place = ("co_filename", "co_firstlineno", "co_name")
    code = _call_original.__code__.replace(**{field: getattr(original.__code__, field) for field in place})
    names = {**original.__globals__, "_otelprof_original": original}
    # With this name, Dynamo would look for the original in the module.
    names.pop("__name__", None)
    attributes = {"__code__": code, "__globals__": names}
    attributes |= dict.fromkeys(("__closure__", "__defaults__", "__kwdefaults__"))
    if not hasattr(original, "__wrapped__"):
        attributes["__signature__"] = inspect.signature(original)
    return attributes


def when_imported(name: str, undo: contextlib.ExitStack, on_import: Callable[[ModuleType], None]) -> None:
    """Never imports the module: some take seconds, and most jobs do not need them all."""

    # torch imports some modules on first use, which may be inside a compiled function.
    @never_compiled
    def contained(module: ModuleType) -> None:
        with log.contained(f"the hook on {name}"):
            on_import(module)

    undo.callback(imports.when_imported(name, contained))
