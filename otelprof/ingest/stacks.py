"""The Python stacks in torch's dumps and snapshots."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from otelprof.tables.site import Site

# A pickle can use one long text in every frame.
_LONGEST_TEXT = 500
_Result = TypeVar("_Result")


class Frame(msgspec.Struct, gc=False):
    name: str
    filename: str
    line: int = 0

    @property
    def site(self) -> Site:
        return Site(self.filename[:_LONGEST_TEXT], self.line % 2**32, self.name[:_LONGEST_TEXT])


class _Stack(msgspec.Struct, gc=False):
    """msgspec prepares a struct's type once, and a bare list's at every call."""

    frames: list[Frame]


class Stacks(Generic[_Result]):
    """Judges each stack of one file once. A pickle may use the same stack any number of times."""

    def __init__(self, judge: Callable[[list[Frame]], _Result]) -> None:
        self._judge = judge
        # By the id of a stack, which is kept so that no other object gets that id.
        self._judged: dict[int, tuple[Any, _Result]] = {}

    def judge(self, frames: Any) -> _Result:
        """Raises `msgspec.ValidationError` unless `frames` is a list of frames."""
        judged = self._judged.get(id(frames))
        if judged is None:
            stack = msgspec.convert({"frames": frames}, _Stack)
            judged = self._judged[id(frames)] = frames, self._judge(stack.frames)
        return judged[1]
