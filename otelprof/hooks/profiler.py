"""When torch's own profilers run. Their flags change too late to be polled."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from otelprof.core import log
from otelprof.hooks.patch import patched


def install(undo: contextlib.ExitStack, on_start: Callable[[], None], on_stop: Callable[[], None]) -> None:
    """`on_start` runs before a profiler takes anything, perhaps twice, and `on_stop` after it has let go."""

    def wrap_start(start: Callable[..., Any]) -> Callable[..., Any]:
        def notify_and_start(*args: Any, **kwargs: Any) -> Any:
            with log.contained("giving way to torch.profiler"):
                on_start()
            return start(*args, **kwargs)

        return notify_and_start

    def wrap_stop(stop: Callable[..., Any]) -> Callable[..., Any]:
        def stop_and_notify(*args: Any, **kwargs: Any) -> Any:
            try:
                return stop(*args, **kwargs)
            finally:
                with log.contained("giving way to torch.profiler"):
                    on_stop()

        return stop_and_notify

    undo.enter_context(patched(profiler, "_prepare_profiler", wrap_start))
    undo.enter_context(patched(profiler, "_enable_profiler", wrap_start))
    undo.enter_context(patched(profiler, "_disable_profiler", wrap_stop))
