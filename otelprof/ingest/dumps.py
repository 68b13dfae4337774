"""The dumps of torch's flight recorder: a pickle or a JSON file for each rank."""

import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from otelprof._native import looks_like_users
from otelprof.core import log
from otelprof.ingest import bounded, files, pickles
from otelprof.ingest.groups import MemberCount
from otelprof.ingest.stacks import Frame, Stacks
from otelprof.tables.collectives import MAX_RANKS, PAIRWISE, Call, Group, Trail
from otelprof.tables.process import Process
from otelprof.tables.run import NoRun
from otelprof.tables.site import NO_SITE, Site

_START_BYTES = 4096
_KEYS = (b"entries", b"pg_config", b"pg_status")
_KEPT_CALLS = 256
_KINDS = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "recv")
_ELEMENT_BYTES = {
    "Double": 8,
    "Long": 8,
    "Half": 2,
    "BFloat16": 2,
    "Short": 2,
    "Byte": 1,
    "Char": 1,
    "Bool": 1,
}


# A pickle can use one long name or shape in every entry, and JSON's numbers can have any size.
_Name = Annotated[str, Meta(max_length=1024)]
_Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Shape = Annotated[list[_Integer], Meta(max_length=64)]


class _Entry(Struct):
    process_group: tuple[_Name, _Name]
    profiling_name: _Name
    collective_seq_id: _Integer
    input_sizes: list[_Shape] = []
    output_sizes: list[_Shape] = []
    input_dtypes: list[_Name] = []
    state: str = ""
    retired: bool = False
    time_created_ns: _Integer = 0
    # `Stacks` checks these.
    frames: Any = ()
    # The user's line among the frames, which `_read` sets.
    site: Any = NO_SITE

    @property
    def kind(self) -> str:
        name = self.profiling_name.split(":", 1)[-1].split(" ")[0]
        return next((each for each in _KINDS if each.replace("_", "") in name.replace("_", "")), name)


class _Config(Struct):
    ranks: str | list[int] = "[]"

    @property
    def ranks_text(self) -> str:
        if isinstance(self.ranks, str):
            return self.ranks
        return str([rank for rank in self.ranks if 0 <= rank < MAX_RANKS])


class _Dump(Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}


def _is_dump(file: Path) -> bool:
    with open(file, "rb") as opened:
        start = opened.read(_START_BYTES)
    if not start.startswith(pickles.MARK):
        text = start.decode(json.detect_encoding(start), "replace")
        return (
            text.lstrip().startswith("{")
            and '"traceEvents"' not in text
            and any(f'"{key.decode()}"' in text for key in _KEYS)
        )
    return any(key in start for key in _KEYS)


def find(paths: Iterable[Path]) -> list[Path]:
    return [file for file in files.directly_in(paths) if _is_dump(file)]


def unfinished_in(text: bytes) -> dict[str, int] | None:
    """By group, the unfinished collectives in a dump. `None` if it has recorded no collective at all."""
    dump = msgspec.json.decode(text, type=_Dump)
    counted = (
        each for each in dump.entries if each.kind not in (*PAIRWISE, "coalesced") and not _is_done(each)
    )
    return Counter(each.process_group[0] for each in counted) if dump.entries else None


def _is_done(entry: _Entry) -> bool:
    # On gloo the state never changes.
    return entry.retired or entry.state == "completed"


def _read(file: Path) -> _Dump:
    try:
        with open(file, "rb") as opened:
            is_pickle = opened.read(1) == pickles.MARK
        content: Any = (
            pickles.read(file) if is_pickle else json.loads(bounded.read_whole(file, pickles.MAX_BYTES))
        )
        dump, stacks = msgspec.convert(content, _Dump), Stacks(_site_of)
        for entry in dump.entries:
            entry.site, entry.frames = stacks.judge(entry.frames), ()
        return dump
    except RecursionError:
        raise NoRun(f"{file} cannot be read as a flight-recorder dump: it nests too deep") from None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise NoRun(f"{file} cannot be read as a flight-recorder dump: {error}") from None


def _site_of(frames: list[Frame]) -> Site:
    outside = [frame for frame in frames if "/torch/" not in frame.filename]
    found = next((frame for frame in outside if looks_like_users(frame.filename)), next(iter(outside), None))
    return found.site if found else NO_SITE


def read(files: list[Path], service: str) -> list[Process]:
    """A rank is the last number in its file's name, as torch writes it."""
    dumps: dict[int, _Dump] = {}
    for file in files:
        rank = int(([0, *re.findall(r"\d{1,6}", file.name)])[-1])
        try:
            if rank in dumps:
                raise NoRun(f"{file} is a second dump of rank {rank}, by the number in its name")
            dumps[rank] = _read(file)
        except NoRun as error:
            if len(files) == 1:
                raise
            log.say(f"{error}. It is left out")
    if not dumps:
        raise NoRun(f"no dump in {files[0].parent} can be read")
    listed = {config.ranks_text for dump in dumps.values() for config in dump.pg_config.values()}
    world_size = 1 + max([*dumps, *(max(_ranks_in(text), default=0) for text in listed)])
    # gloo's dumps do not say which ranks a group has.
    users = defaultdict(list, {"0": list(range(world_size))})
    for rank, dump in sorted(dumps.items()):
        for name in {each.process_group[0] for each in dump.entries} - {"0"}:
            users[name].append(rank)

    @functools.cache
    def listed_members(ranks_text: str) -> str:
        return _text_of(_ranks_in(ranks_text))

    inferred_members = {name: _text_of(ranks) for name, ranks in users.items()}
    processes, member_count = [], MemberCount()
    for rank, dump in dumps.items():
        members = {name: listed_members(config.ranks_text) for name, config in dump.pg_config.items()}
        trail = _trail_of(dump, members, inferred_members)
        try:
            member_count.add(trail)
        except bounded.TooLarge as error:
            raise NoRun(f"the dump of rank {rank} cannot be read: {error}") from None
        processes.append(
            Process(
                run_id=service, service=service, source="dump", rank=rank, world_size=world_size, trail=trail
            )
        )
    return processes


def _ranks_in(text: str) -> list[int]:
    return [rank for rank in map(int, re.findall(r"\d{1,7}", text)) if rank < MAX_RANKS]


def _text_of(ranks: list[int]) -> str:
    return f"0-{len(ranks) - 1}" if ranks and ranks == list(range(len(ranks))) else ",".join(map(str, ranks))


def _trail_of(dump: _Dump, listed_members: dict[str, str], inferred_members: dict[str, str]) -> Trail:
    groups: list[Group] = []
    index_of: dict[str, int] = {}
    calls = []
    for entry in (each for each in dump.entries if each.kind != "coalesced"):
        name, description = entry.process_group
        if name not in index_of:
            index_of[name] = len(groups)
            members = listed_members.get(name) or inferred_members[name]
            groups.append(Group(name, description, members, not entry.profiling_name.startswith("gloo"), 0))
        calls.append(call := _call_of(entry, index_of[name]))
        groups[call.group].launched = max(groups[call.group].launched, call.sequence)
    # gloo also retires a collective that has timed out.
    if calls and calls[-1].state == "done" and not groups[calls[-1].group].is_on_device:
        calls[-1].state = "launched"
    kept = [each for at, each in enumerate(calls) if each.state != "done" or at >= len(calls) - _KEPT_CALLS]
    return Trail(groups, kept)


def _call_of(entry: _Entry, group: int) -> Call:
    dtype = next(iter(entry.input_dtypes), "") * (entry.kind != "barrier")
    sizes = max(entry.input_sizes, entry.output_sizes, key=lambda tensors: sum(map(math.prod, tensors)))
    # As in `nccl:send 0->3`, with ranks within the group.
    peer = re.search(r"(?:->|<-)(\d{1,7})$", entry.profiling_name)
    return Call(
        group,
        0 if entry.kind in PAIRWISE else entry.collective_seq_id,
        entry.kind,
        "done" if _is_done(entry) else "open",
        min(abs(sum(map(math.prod, sizes))), 2**60) * _ELEMENT_BYTES.get(dtype, 4) * bool(dtype),
        dtype,
        next(iter(sizes), []) * bool(dtype),
        int(peer[1]) if peer else -1,
        entry.site,
        entry.time_created_ns,
    )
