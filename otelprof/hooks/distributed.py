"""When the process joins a process group, and when its Python waits for other ranks."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, patched

_LAUNCHES = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|send|recv|(monitored_)?barrier|end_coalescing)\w*"
)


def install(undo: contextlib.ExitStack, target: Target) -> None:
    if torch.distributed.is_available():
        _native.watch_collectives()
        # Jobs import `init_process_group` by name, so a patch of that could come too late.
        wrap = functools.partial(_wrap_update, target.identify)
        undo.enter_context(patched(torch.distributed.distributed_c10d, "_update_default_pg", wrap))
        # With gloo, waiting happens in `wait`. With other backends a launch can block too.
        group = torch.distributed.ProcessGroup
        for name in filter(_LAUNCHES.fullmatch, list(vars(group))):
            undo.enter_context(patched(group, name, _native.wrap_collective))
        undo.enter_context(patched(torch.distributed.Work, "wait", _native.wrap_collective))


def _wrap_update(identify: Callable[[], None], update: Callable[..., None]) -> Callable[..., None]:
    def update_and_identify(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        with log.contained("finding the rank"):
            identify()

    return update_and_identify
