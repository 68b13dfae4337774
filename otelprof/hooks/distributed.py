"""When the process joins a process group, and so learns its rank."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from otelprof.core import log
from otelprof.hooks.patch import Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    if torch.distributed.is_available():
        # Jobs import `init_process_group` by name, so a patch of that could come too late.
        wrap = functools.partial(_wrap_update, target.identify)
        undo.enter_context(patched(torch.distributed.distributed_c10d, "_update_default_pg", wrap))


def _wrap_update(identify: Callable[[], None], update: Callable[..., None]) -> Callable[..., None]:
    def update_and_identify(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        with log.contained("finding the rank"):
            identify()

    return update_and_identify
