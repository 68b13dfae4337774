"""Compilation by torch.compile, which opens no range of its own, and what becomes of each frame."""

import contextlib
import functools
import re
import time
from types import CodeType, ModuleType
from typing import Any

from otelprof import _native
from otelprof.core import identity, log
from otelprof.core.identity import CompiledFrame
from otelprof.hooks import callers
from otelprof.hooks.patch import Around, Target, patched, when_imported

_MAX_FRAMES = 32
_MAX_BREAKS = 8
_MAX_CHARACTERS = 300
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)(_at_\d+)+$")


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("torch._dynamo", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, dynamo: ModuleType) -> None:
    # `torch._dynamo.reset()` clears the registered callbacks, so patch the calls that run them.
    handler = type(dynamo.callback_handler)
    undo.enter_context(patched(handler, "run_start_callbacks", functools.partial(_begin, dynamo)))
    undo.enter_context(patched(handler, "run_end_callbacks", _end))
    with log.contained("following torch.compile's frames"):
        undo.enter_context(patched(dynamo.convert_frame, "_compile", _Frames(target, dynamo.utils).follow))


def _guard_in(reason: str) -> str:
    """As in `0/0: tensor 'x' size mismatch at index 0. expected 8, actual 4  # source`."""
    return reason.splitlines()[0].split(": ", 1)[-1].partition("  #")[0].strip()[:_MAX_CHARACTERS]


def _begin(dynamo: ModuleType, *_: object) -> None:
    _native.begin_phase("compile")
    with log.contained("the reason for recompiling"):
        context = dynamo.utils.get_metrics_context()
        if reason := context.in_progress() and context._metrics.get("recompile_reason"):
            _native.note_range(_guard_in(reason))


def _end(*_: object) -> None:
    _native.end_phase("compile")


def _site(file: str, line: int, function: str) -> identity.SiteFields:
    return identity.clean(file), line, identity.clean(_RESUMED.sub(r"\1", function))


class _Frames:
    def __init__(self, target: Target, utils: Any) -> None:
        self._target, self._utils = target, utils
        self._breaks: list[Any] = utils.graph_break_reasons
        self._frames: dict[identity.SiteFields, CompiledFrame] = {}

    def follow(self, code: CodeType, *_: object, **__: object) -> Around:
        known, began = len(self._breaks), time.monotonic_ns()
        _result, error = yield
        self._note(code, self._breaks[known:], time.monotonic_ns() - began, error)

    def _note(self, code: CodeType, breaks: list[Any], spent: int, error: BaseException | None) -> None:
        metrics = self._utils.get_compilation_metrics()[-1]
        site = _site(code.co_filename, code.co_firstlineno, getattr(code, "co_qualname", code.co_name))
        # torch compiles one of its own modules, such as a `Sequential`, through a wrapper that says nothing.
        is_call = "/torch/_dynamo/" in code.co_filename and (caller := callers.find(self._target)[0])[1] != 0
        site = caller if is_call else site
        step = self._target.engine.channel().position()["number"]
        frame = self._frames.get(site) or CompiledFrame(
            site=site,
            is_call=is_call,
            compiles=0,
            recompiles=0,
            recompile_ns=0,
            first_recompile_at=step,
            last_recompile_at=step,
            guard="",
            gave_up_at=None,
            breaks=[],
        )
        if metrics.recompile_reason:
            frame["guard"] = identity.clean(_guard_in(metrics.recompile_reason))
        # torch has logged this as a warning, and now raises it.
        if "recompile limit" in str(error):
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
            if (at := _site(line.filename, line.lineno or 0, line.name)) not in dict(frame["breaks"]):
                frame["breaks"].append((at, reason))
        self._frames[site] = frame
        if len(self._frames) > _MAX_FRAMES:
            del self._frames[min(self._frames, key=lambda each: _troubles(self._frames[each]))]
        self._target.note(compiled_frames=tuple(self._frames.values()))


def _troubles(frame: CompiledFrame) -> tuple[bool, int]:
    return frame["gave_up_at"] is not None, frame["recompiles"] + len(frame["breaks"])
