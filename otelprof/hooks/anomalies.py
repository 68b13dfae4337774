"""Autograd's anomaly detection, which is easily left on after debugging."""

import contextlib

import torch

from otelprof.hooks.patch import Target, patched

_SETTING = "anomaly_detection"
# A block that switches it on in each step leaves it off in between.
_TIMES_TO_BE_A_HABIT = 10


def install(undo: contextlib.ExitStack, target: Target) -> None:
    times = 0

    def on_switch(enabled: object = False, check_nan: object = True, **_: object) -> None:
        nonlocal times
        # torch.compile switches it on in this way while it traces a graph.
        if enabled is True and check_nan is False:
            return
        times += enabled is True
        target.note_setting(_SETTING, enabled is True or times >= _TIMES_TO_BE_A_HABIT)

    on_switch(torch.is_anomaly_enabled())
    undo.enter_context(patched(torch, "set_anomaly_enabled", on_switch))
