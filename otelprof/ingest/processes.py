"""Tells which process recorded a profile."""

import dataclasses
import os
from pathlib import Path

from otelprof import _native
from otelprof.core.identity import Identity, clean
from otelprof.core.options import Options

# No job pays for rendering these series, and the costliest kernel may come late.
LABEL_ROOM = 16


def service_named_after(path: Path) -> str:
    return os.path.basename(os.path.abspath(path)).partition(".")[0] or "traces"


def of_run(run_id: str, service: str, options: Options) -> Identity:
    """What all processes of a recorded run share."""
    return Identity(
        clean(run_id),
        clean(service),
        "",
        host="unknown",
        pid=0,
        peak_flops=options.peak_flops,
        peak_bandwidth=options.peak_bandwidth,
    )


def identify(profile: _native.Profile, run: Identity) -> Identity:
    rank = max(profile.rank or 0, 0)
    return dataclasses.replace(
        run,
        rank=rank,
        local_rank=None,
        world_size=max(profile.world_size or 1, rank + 1),
        host=profile.host or run.host,
        pid=profile.pid or 0,
    )


def with_settings_of(profile: _native.Profile, who: Identity) -> Identity:
    return dataclasses.replace(who, costly_settings=tuple(filter(None, [profile.why_no_kernels])))
