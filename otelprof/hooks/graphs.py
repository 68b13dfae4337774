"""CUDA graphs. A replay runs no Python, so it stands for what the job did while the graph was captured."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from otelprof import _native
from otelprof.core import context
from otelprof.hooks.model_steps import LibraryStep
from otelprof.hooks.patch import Target, patched

# Whether each graph holds a backward pass, and the id of the optimizer that steps in it, or 0.
_Contents = weakref.WeakKeyDictionary[Any, tuple[bool, int]]


def install(undo: contextlib.ExitStack, target: Target) -> None:
    contents: _Contents = weakref.WeakKeyDictionary()
    for name, wrap in (("capture_end", _wrap_end), ("capture_begin", _wrap_begin), ("replay", _wrap_replay)):
        undo.enter_context(patched(torch.cuda.CUDAGraph, name, functools.partial(wrap, target, contents)))


def _wrap_begin(target: Target, contents: _Contents, begin: Callable[..., Any]) -> Callable[..., Any]:
    def notify_and_begin(*args: Any, **kwargs: Any) -> Any:
        try:
            target.engine.capture_graph(True)
            _native.begin_graph()
            return begin(*args, **kwargs)
        except BaseException:
            _native.end_graph()
            target.engine.capture_graph(False)
            raise

    return notify_and_begin


def _wrap_end(target: Target, contents: _Contents, end: Callable[..., Any]) -> Callable[..., Any]:
    def end_and_notify(graph: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            contents[graph] = _native.end_graph()
            target.engine.capture_graph(False)

    return end_and_notify


def _wrap_replay(target: Target, contents: _Contents, replay: Callable[..., Any]) -> Callable[..., Any]:
    def replay_in_step(graph: object) -> Any:
        # torch.compile and `make_graphed_callables` replay their graphs as parts of these passes.
        if _native.in_model_call() or _native.in_backward():
            return replay(graph)
        has_backward, optimizer = contents.get(graph, (False, 0))
        if has_backward or optimizer:
            _native.replay_graph(has_backward)
            with _native.PhaseBlock("graph"):
                result = replay(graph)
            if optimizer:
                _native.end_training_step(optimizer)
            return result
        if _native.running_step() or context.this_thread.only_helps:
            _native.replay_graph(False)
            return replay(graph)
        with LibraryStep(target, "infer", graph):
            _native.replay_graph(False)
            return replay(graph)

    return replay_in_step
