"""Compilation by torch.compile, which opens no range of its own, and what becomes of each frame."""

import contextlib
import functools
import re
import sys
import time
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from otelprof import _native
from otelprof.core import identity, log
from otelprof.core.identity import CompiledFrame
from otelprof.hooks.patch import Target, patched, when_imported

_MAX_FRAMES = 32
_MAX_BREAKS = 8
_MAX_CHARACTERS = 300
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)(_at_\d+)+$")


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("torch._dynamo", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, dynamo: ModuleType) -> None:
    # `torch._dynamo.reset()` clears the registered callbacks, so wrap the calls that run them.
    handler = type(dynamo.callback_handler)
    undo.enter_context(patched(handler, "run_start_callbacks", functools.partial(_wrap_start, dynamo)))
    undo.enter_context(patched(handler, "run_end_callbacks", _wrap_end))
    with log.contained("following torch.compile's frames"):
        undo.enter_context(patched(dynamo.convert_frame, "_compile", _Frames(target, dynamo.utils).wrap))


def _guard_in(reason: str) -> str:
    """As in `0/0: tensor 'x' size mismatch at index 0. expected 8, actual 4  # source`."""
    return reason.splitlines()[0].split(": ", 1)[-1].partition("  #")[0].strip()[:_MAX_CHARACTERS]


def _wrap_start(dynamo: ModuleType, run: Callable[..., None]) -> Callable[..., None]:
    def begin_compilation(*args: Any) -> None:
        _native.begin_phase("compile")
        with log.contained("the reason for recompiling"):
            context = dynamo.utils.get_metrics_context()
            if reason := context.in_progress() and context._metrics.get("recompile_reason"):
                _native.note_range(_guard_in(reason))
        run(*args)

    return begin_compilation


def _wrap_end(run: Callable[..., None]) -> Callable[..., None]:
    def end_compilation(*args: Any) -> None:
        _native.end_phase("compile")
        run(*args)

    return end_compilation


def _site(file: str, line: int, function: str) -> str:
    return identity.clean(f"{file}:{line} in " + _RESUMED.sub(r"\1", function))


class _Frames:
    def __init__(self, target: Target, utils: Any) -> None:
        self._target, self._utils = target, utils
        self._frames: dict[str, CompiledFrame] = {}

    def wrap(self, compile_frame: Callable[..., Any]) -> Callable[..., Any]:
        breaks = self._utils.graph_break_reasons

        def compile_and_note(code: CodeType, *args: Any, **kwargs: Any) -> Any:
            known, began = len(breaks), time.monotonic_ns()
            try:
                return compile_frame(code, *args, **kwargs)
            finally:
                with log.contained("following torch.compile's frames"):
                    self._note(code, breaks[known:], time.monotonic_ns() - began)

        return compile_and_note

    def _note(self, code: CodeType, breaks: list[Any], spent: int) -> None:
        metrics = self._utils.get_compilation_metrics()[-1]
        site = _site(code.co_filename, code.co_firstlineno, getattr(code, "co_qualname", code.co_name))
        step = self._target.engine.channel().position()["number"]
        frame = self._frames.get(site) or CompiledFrame(
            site=site,
            compiles=0,
            recompiles=0,
            recompile_ns=0,
            first_recompile_at=step,
            last_recompile_at=step,
            guard="",
            gave_up_at=None,
            breaks={},
        )
        if metrics.recompile_reason:
            frame["guard"] = identity.clean(_guard_in(metrics.recompile_reason))
        # torch has logged this as a warning, and now raises it.
        if "recompile limit" in str(sys.exc_info()[1]):
            frame["gave_up_at"] = step
        elif metrics.recompile_reason:
            frame["first_recompile_at"] = frame["first_recompile_at"] if frame["recompiles"] else step
            frame["last_recompile_at"] = step
            frame["recompiles"] += 1
            frame["recompile_ns"] += spent
        frame["compiles"] += frame["gave_up_at"] is None
        for each in (each for each in breaks if each.user_stack and len(frame["breaks"]) < _MAX_BREAKS):
            line = each.user_stack[-1]
            reason = identity.clean(each.reason.strip().partition("\n")[0][:_MAX_CHARACTERS])
            frame["breaks"].setdefault(_site(line.filename, line.lineno, line.name), reason)
        self._frames[site] = frame
        if len(self._frames) > _MAX_FRAMES:
            del self._frames[min(self._frames, key=lambda each: _troubles(self._frames[each]))]
        self._target.note(compiled_frames=tuple(self._frames.values()))


def _troubles(frame: CompiledFrame) -> tuple[bool, int]:
    return frame["gave_up_at"] is not None, frame["recompiles"] + len(frame["breaks"])
