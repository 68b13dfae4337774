"""When torch's own profilers run. Their flags change too late to be polled."""

import contextlib
from collections.abc import Callable

from torch.autograd import profiler

from otelprof.hooks.patch import Around, patched


def install(undo: contextlib.ExitStack, on_start: Callable[[], None], on_stop: Callable[[], None]) -> None:
    """`on_start` runs before a profiler takes anything, perhaps twice, and `on_stop` after it has let go."""

    def before_start(*_: object, **__: object) -> None:
        on_start()

    def after_stop(*_: object, **__: object) -> Around:
        yield
        on_stop()

    undo.enter_context(patched(profiler, "_prepare_profiler", before_start))
    undo.enter_context(patched(profiler, "_enable_profiler", before_start))
    undo.enter_context(patched(profiler, "_disable_profiler", after_stop))
