"""The lines of the loops that train, so that what a job does after them is not taken for a stall."""

import contextlib
import dis
import sys
from types import CodeType, FrameType

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, never_compiled

_MAX_CALLS = 256
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


def install(undo: contextlib.ExitStack, target: Target) -> None:
    _native.find_loops_with(TrainingLoops(target.interpreter))
    undo.callback(_native.find_loops_with, None)


def loops_in(code: CodeType) -> list[range]:
    """The offsets of each loop's instructions."""
    return [
        range(jump.argval, jump.offset + 1)
        for jump in dis.get_instructions(code)
        if jump.opcode in _JUMPS and jump.argval <= jump.offset and "NO_INTERRUPT" not in jump.opname
    ]


class TrainingLoops:
    def __init__(self, interpreter: _native.Interpreter) -> None:
        self._interpreter = interpreter
        # By file and line, the calls whose loops are known.
        self._calls: set[tuple[str, int]] = set()

    @never_compiled
    def find(self) -> None:
        """Called before the 1st, 2nd, 4th and 8th backward pass, and so on."""
        with log.contained("finding the training loop"):
            frame: FrameType | None = sys._getframe(1)
            while frame is not None and len(self._calls) < _MAX_CALLS:
                self._add_loops_around(frame)
                frame = frame.f_back
            return
        _native.find_loops_with(None)

    def _add_loops_around(self, frame: FrameType) -> None:
        code = frame.f_code
        if (call := (code.co_filename, frame.f_lineno)) in self._calls:
            return
        self._calls.add(call)
        loops = [loop for loop in loops_in(code) if frame.f_lasti in loop]
        lines = [
            line for offset, _, line in code.co_lines() if line and any(offset in loop for loop in loops)
        ]
        if lines:
            self._interpreter.add_training_loop(code.co_filename, min(lines), max(lines))
