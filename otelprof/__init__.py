"""A PyTorch profiler that stays on in production.

`OTELPROF=1 python train.py` needs no code. The same from Python:

    with otelprof.profile(level="ops"):
        train()
"""

# Python may import this package as it starts, so nothing is loaded until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from otelprof.core.errors import OptionError, ProbeError
    from otelprof.handler import trace_handler
    from otelprof.lifecycle import collector, profile, start, stop
    from otelprof.own_summary import summary
    from otelprof.phases import phase
    from otelprof.steps import count, set_step, step

__all__ = [
    "OptionError",
    "ProbeError",
    "collector",
    "count",
    "phase",
    "profile",
    "set_step",
    "start",
    "step",
    "stop",
    "summary",
    "trace_handler",
]

_MODULES = {
    "core.errors": ("OptionError", "ProbeError"),
    "handler": ("trace_handler",),
    "lifecycle": ("collector", "profile", "start", "stop"),
    "own_summary": ("summary",),
    "phases": ("phase",),
    "steps": ("count", "set_step", "step"),
    "core.version": ("__version__",),
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"otelprof.{module}"), name)
            return value
    raise AttributeError(f"module 'otelprof' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
