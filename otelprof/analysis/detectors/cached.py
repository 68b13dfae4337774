"""What the analysis needs from each process's tables. The exporter stores it, so that a summary of thousands
of ranks need not open their rollups. It is derived again wherever it is missing or from another version.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw

from otelprof import tables
from otelprof.analysis.claims.candidate import Candidate
from otelprof.core import log
from otelprof.tables import encoding
from otelprof.tables.process import Cache, Process

_Subject = TypeVar("_Subject")
_Content = TypeVar("_Content")


@functools.cache
def version() -> str:
    """A digest of the code, so that no change to a rule can leave an old result in use."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(tables.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def stored(process: Process, key: str, kind: type[_Content]) -> _Content | None:
    if process.cache is None or process.cache.version != version() or key not in process.cache.entries:
        return None
    try:
        content: _Content = encoding.decoder(cast(Any, kind)).decode(process.cache.entries[key])
    except msgspec.DecodeError:
        return None
    return content


def as_cache(entries: dict[str, object]) -> Cache:
    return Cache(version(), {key: Raw(encoding.ENCODER.encode(content)) for key, content in entries.items()})


def name_of(detector: Callable[..., object]) -> str:
    return detector.__module__.rpartition(".")[2]


def run_contained(detector: Callable[[_Subject], Iterable[Candidate]], subject: _Subject) -> list[Candidate]:
    """A fault in one detector costs only its own findings."""
    with log.contained(f"the finding rule {name_of(detector)}"):
        return list(detector(subject))
    return []


def found_by(detector: Callable[[Process], Iterable[Candidate]], process: Process) -> list[Candidate]:
    candidates = stored(process, name_of(detector), list[Candidate])
    return run_contained(detector, process) if candidates is None else candidates
