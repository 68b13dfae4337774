"""Since when torch.profiler has been recording. It keeps every event until it stops."""

import contextlib

from torch.autograd import profiler as torch_profiler

from otelprof.hooks import profiler
from otelprof.hooks.patch import Target

# A profile of this many steps is long enough to show as growth, so it is remembered after its end.
_MANY_STEPS = 40


def install(undo: contextlib.ExitStack, target: Target) -> None:
    since = 0

    def step() -> int:
        return target.engine.completed_steps() or 0

    def on_start() -> None:
        nonlocal since
        since = step()
        target.note(profiled_since=since)

    def on_stop() -> None:
        if step() - since < _MANY_STEPS:
            target.note(profiled_since=None)

    profiler.install(undo, on_start, on_stop)
    if torch_profiler._is_profiler_enabled:
        on_start()
