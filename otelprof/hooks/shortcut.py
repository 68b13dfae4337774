"""The ranges that torch opens in every step, heard directly while nobody else listens.

Their round trip through Python and the dispatcher serves only to tell observers, and costs more than all
that otelprof does in a step whose ops it does not record.
"""

import contextlib
import inspect
import sys
from types import FunctionType

import torch
from torch.autograd import profiler
from torch.autograd.profiler import record_function

from otelprof import _native
from otelprof.hooks.patch import Target

# Before adding a release, check that each caller below uses its range only in a bare `with`, and that
# `record_function` has no listener but RecordFunction's callbacks and those below.
_KNOWN_RELEASES = ("2.9.", "2.10.", "2.11.", "2.12.", "2.13.", "2.14.")

# An object, one of its attributes, and what that must still be.
_Condition = tuple[object, str, object]


def install(undo: contextlib.ExitStack, target: Target) -> None:
    # From 3.14, Python specialises the call of a class in a way that passes its vectorcall slot by.
    if sys.version_info >= (3, 14) or not str(torch.__version__).startswith(_KNOWN_RELEASES):
        return
    methods = {name: getattr(record_function, name) for name in ("__init__", "__enter__", "__exit__")}
    op = torch.ops.profiler._record_function_enter_new
    if type(op) is not torch._ops.OpOverloadPacket or not all(map(_is_torchs, methods.values())):
        return
    unwrapped: list[_Condition] = [(record_function, name, method) for name, method in methods.items()]
    unwrapped.append((torch.ops.profiler, "_record_function_enter_new", op))
    callers = (
        torch.optim.Optimizer.profile_hook_step(lambda: None),
        inspect.unwrap(torch.optim.Optimizer.zero_grad),
        inspect.unwrap(torch.utils.data.dataloader._BaseDataLoaderIter.__next__),
    )
    undo.callback(_native.close_shortcut, record_function)
    _native.open_shortcut(
        record_function,
        tuple(caller.__code__ for caller in callers if _is_torchs(caller)),
        (*unwrapped, *_no_profiler_runs()),
    )


def _is_torchs(function: object) -> bool:
    """Another tool's wrapper copies a function's names, but has its own globals."""
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith("torch.")


def _no_profiler_runs() -> list[_Condition]:
    monitor = getattr(profiler, "_maybe_cupti_monitor", lambda: None)()
    conditions: list[_Condition] = [
        (profiler, "_is_profiler_enabled", False),
        # torch's CUPTI monitor, in 2.13 and in 2.14.
        (monitor, "_monitor_singleton", None),
        (profiler, "_active_cupti_profiler_observer", None),
    ]
    return [(owner, name, idle) for owner, name, idle in conditions if hasattr(owner, name)]
