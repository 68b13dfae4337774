"""Tells which process recorded a profile, and sums profiles up with no exporter and no file."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from otelprof import _native
from otelprof.core.identity import Identity, clean
from otelprof.core.options import Options
from otelprof.core.settings import Settings
from otelprof.model.rows import OpRow, Row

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


@dataclasses.dataclass
class Replayed:
    identity: Identity
    totals: str = ""
    rows: list[Row] = dataclasses.field(default_factory=list)
    ops: list[OpRow] = dataclasses.field(default_factory=list)

    def take_rows(self, pipeline: _native.Pipeline) -> None:
        has_all = False
        while not has_all:
            has_all = pipeline.publish()
            for header, payload in iter(pipeline.channel().pop, None):
                if "rows" in (kind := json.loads(header)):
                    self.rows += msgspec.json.Decoder(Row).decode_lines(payload)
                elif "ops" in kind:
                    self.ops += msgspec.json.Decoder(OpRow).decode_lines(payload)


def replay(profiles: Iterable[_native.Profile], run: Identity, options: Options) -> list[Replayed]:
    """A process may have written several files."""
    pipelines: dict[Identity, _native.Pipeline] = {}
    found: dict[Identity, Replayed] = {}
    for profile in profiles:
        who = identify(profile, run)
        if who not in pipelines:
            pipelines[who] = _native.Pipeline(options, Settings.for_nothing(), None, LABEL_ROOM)
            pipelines[who].start_exporter()
        pipeline, own = pipelines[who], found.setdefault(who, Replayed(who))
        steps = pipeline.replay(profile, None)
        while pipeline.replay_step(steps):
            own.take_rows(pipeline)
        own.identity, own.totals = with_settings_of(profile, who), pipeline.snapshot()
    for who, pipeline in pipelines.items():
        pipeline.close()
        found[who].take_rows(pipeline)
    return list(found.values())
