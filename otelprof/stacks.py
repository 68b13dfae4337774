"""Python stacks of a step that is overdue or stuck."""

import gc
import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType

_MAX_FRAMES = 48
_MAX_THREADS = 32
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(__file__) + os.sep)
# Installed packages, and code that Python or torch generates.
_NOT_USERS = ("/site-packages/", "/dist-packages/", "<frozen ", "<eval_with_key>", "/torchinductor_")


def is_users(path: str) -> bool:
    return not (path.startswith(_LIBRARIES) or any(mark in path for mark in _NOT_USERS))


def sample(thread: int, all_threads: bool) -> tuple[str, str]:
    """The thread's innermost line of the user's own code, and stacks as text."""
    frames = _current_frames()
    own = _walk(frames.pop(thread, None))
    site = next((line for line in own if is_users(line[0])), own[0] if own else None)
    text = _format(own)
    if all_threads:
        names = {other.ident: other.name for other in threading.enumerate()}
        others = [ident for ident in frames if not names.get(ident, "").startswith("otelprof")]
        text = f"Thread {names.get(thread, thread)}, the step's own:\n{text}" + "".join(
            f"\nThread {names.get(ident, ident)}:\n{_format(_walk(frames[ident]))}"
            for ident in others[:_MAX_THREADS]
        )
    return (f"{os.path.basename(site[0])}:{site[1]} in {site[2]}" if site else ""), text


def _current_frames() -> dict[int, FrameType]:
    # Before 3.12, a collection can start in here under the interpreter's lock on its threads, and
    # deadlock if a finalizer gives up the GIL.
    pause = sys.version_info < (3, 12) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pause:
            gc.enable()


def _walk(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """Innermost first. No source is read: the disk may be what is stuck."""
    frames = traceback.walk_stack(frame) if frame else ()
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def _format(lines: list[tuple[str, int, str]]) -> str:
    """Innermost first too, because backends cut long attributes at the end."""
    return "".join(f'  File "{path}", line {line}, in {name}\n' for path, line, name in lines[:_MAX_FRAMES])
