"""When the process joins a process group, and when its Python waits for other ranks."""

import contextlib
import functools
import re

import torch

from otelprof import _native
from otelprof.hooks.patch import Around, Target, patched, replaced

_LAUNCHES = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|send|recv|(monitored_)?barrier|end_coalescing)\w*"
)


def install(undo: contextlib.ExitStack, target: Target) -> None:
    if torch.distributed.is_available():
        _native.watch_collectives()
        # Jobs import `init_process_group` by name, so a patch of that could come too late.
        identify = functools.partial(_identify_afterwards, target)
        undo.enter_context(patched(torch.distributed.distributed_c10d, "_update_default_pg", identify))
        # With gloo, waiting happens in `wait`. With other backends a launch can block too.
        group = torch.distributed.ProcessGroup
        launches = [(group, name) for name in vars(group) if _LAUNCHES.fullmatch(name)]
        for owner, name in (*launches, (torch.distributed.Work, "wait")):
            if wrapper := _native.wrap_collective(getattr(owner, name)):
                undo.enter_context(replaced(owner, name, wrapper))


def _identify_afterwards(target: Target, *_: object, **__: object) -> Around:
    yield
    target.identify()
