"""A PyTorch profiler that stays on in production.

`OTELPROF=1 python train.py` needs no code. The same from Python:

    with otelprof.profile(level="ops"):
        train()
"""

# Python may import this package as it starts, so nothing is loaded until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from otelprof.core.errors import OptionError, ProbeError, QueryError
    from otelprof.reading.query import load
    from otelprof.runtime.handler import trace_handler
    from otelprof.runtime.lifecycle import collector, profile, start, stop
    from otelprof.runtime.own_summary import summary
    from otelprof.runtime.phases import phase
    from otelprof.runtime.steps import count, set_step, step

__all__ = [
    "OptionError",
    "ProbeError",
    "QueryError",
    "collector",
    "count",
    "load",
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
    "core.errors": ("OptionError", "ProbeError", "QueryError"),
    "reading.query": ("load",),
    "runtime.handler": ("trace_handler",),
    "runtime.lifecycle": ("collector", "profile", "start", "stop"),
    "runtime.own_summary": ("summary",),
    "runtime.phases": ("phase",),
    "runtime.steps": ("count", "set_step", "step"),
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
