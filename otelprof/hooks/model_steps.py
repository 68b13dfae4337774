"""Inference steps that otelprof finds itself: a call of a model, or of a library that runs one."""

import contextlib
import functools
import sys
from types import TracebackType
from typing import Any

import torch
from torch.compiler import is_compiling

from otelprof import _native
from otelprof.core import context, log
from otelprof.hooks.patch import Around, Hook, Target, never_compiled


def install(undo: contextlib.ExitStack, target: Target) -> None:
    context.this_thread.only_helps = False
    _native.find_steps_with(ModelSteps(target))
    undo.callback(_native.find_steps_with, None)


class ModelSteps:
    """What the native wrapper of a model's call asks, if gradients are off and the thread is in no step."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # These are built-in functions, so that no Python runs for a call unless there may be a parent.
        self.graph_task = torch._C._current_graph_task_id
        self.is_no_request = (
            functools.partial(getattr, torch.compiler, "_is_compiling_flag", False),
            torch._C._is_tracing,
            functools.partial(getattr, context.this_thread, "only_helps"),
        )
        self.may_have_parent = (
            functools.partial(sys.modules.get, "opentelemetry.trace"),
            functools.partial(getattr, context.this_thread, "handed_span"),
            context.is_inside_a_step,
        )

    @never_compiled
    def place(self) -> context.SpanContext | int | None:
        """The parent span of a new step, if it has one. Or else the id of a step to join, or 0 for none."""
        with log.contained("finding inference steps"):
            return context.marked_step() or self._target.parent_span()
        _native.find_steps_with(None)
        return 0

    @never_compiled
    def fail(self, step: int, error: BaseException, stack: TracebackType | None) -> None:
        self._target.fail(step, error.with_traceback(stack))


class LibraryStep:
    """A call of a library. It is a step of its own, or else adds to the step that it is in."""

    def __init__(self, target: Target, name: str, model: object, scales_with_inputs: bool = False) -> None:
        self._target = target
        self._own: _native.MarkedStep | None = None
        self._has_joined = False
        # What the library's call has raised, for the end of a `with` block.
        self.error: BaseException | None = None
        self.is_part_of_training = False
        # The id stays 0 on a thread that is still training, where generating is a rollout or an evaluation.
        self.id = 0
        with log.contained(f"finding {name} steps"):
            if is_compiling():
                return
            may_serve = _native.may_begin_step() and not getattr(model, "training", False)
            if may_serve or not _native.thread_trains():
                self._begin(name)
                _native.name_model(self.id, model, _name_of(model), scales_with_inputs)
            else:
                self.is_part_of_training = True
                _native.in_library_call(True)

    def _begin(self, name: str) -> None:
        self.id = _native.running_step()
        if not self.id and (inside := context.marked_step()):
            self.id, self._has_joined = inside, True
            _native.take_turn(inside, _native.Turn.JOINS)
        elif not self.id:
            self._own = _native.MarkedStep(name, self._target.parent_span(), found=True)
            self.id = self._own.id

    def __enter__(self) -> "LibraryStep":
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        self.end(error or self.error)

    def end(self, error: BaseException | None = None) -> None:
        if self.is_part_of_training:
            _native.in_library_call(False)
        elif self._has_joined:
            _native.take_turn(self.id, _native.Turn.LEAVES)
        elif self._own is not None:
            try:
                self._target.fail(self._own.id, error)
            finally:
                self._own.end()


def as_step(target: Target, name: str, scales_with_inputs: bool = False) -> Hook:
    """Each call of a model's method is a step."""

    def run_as_step(model: object, /, *_: object, **__: object) -> Around:
        with LibraryStep(target, name, model, scales_with_inputs) as step:
            _result, step.error = yield

    return run_as_step


def _name_of(model: Any) -> str:
    """Each library keeps what a model was loaded from in another place."""
    card, config = getattr(model, "model_card_data", None), getattr(model, "model_config", None)
    names = (
        getattr(model, "name_or_path", None),
        getattr(card, "base_model", None),
        getattr(config, "model", None),
        getattr(config, "model_path", None),
    )
    return next((name for name in names if name and isinstance(name, str)), type(model).__name__)
