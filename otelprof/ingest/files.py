"""Trace files, plain or gzipped. Nothing here needs torch."""

import codecs
import contextlib
import io
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from otelprof import _native
from otelprof.core import log
from otelprof.ingest import bounded
from otelprof.tables import SUMMARY_SUFFIX

# By the offset and the bytes that mark them.
_ARCHIVES = {
    "a zip archive": (0, b"PK\x03\x04"),
    "a tar archive": (257, b"ustar"),
    "packed with Zstandard": (0, b"\x28\xb5\x2f\xfd"),
    "packed with xz": (0, b"\xfd7zXZ"),
    "packed with bzip2": (0, b"BZh"),
}
_JSON_STARTS = (b"{", b"[")
_MAX_UNPACKED_BYTES = 64 * 2**30


def find(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Each file once, with folders searched all the way down; and the folders that hold none."""
    found = {path: sorted(_traces_in(path)) if path.is_dir() else [path] for path in paths}
    distinct = {os.path.realpath(file): file for files in found.values() for file in files}
    return list(distinct.values()), [path for path, files in found.items() if not files]


def directly_in(paths: Iterable[Path]) -> list[Path]:
    """These files, and those in these folders. A pipe is left out, because it can be read only once."""
    found = (file for path in paths for file in (sorted(path.glob("[!.]*")) if path.is_dir() else [path]))
    return [file for file in found if file.is_file()]


def _traces_in(folder: Path) -> Iterator[Path]:
    for file in folder.rglob("*"):
        name = file.name.lower()
        ours = name.endswith(SUMMARY_SUFFIX) or (file.parent.name == "targets" and name.startswith("rank"))
        if name.endswith((".json", ".gz")) and not name.startswith(".") and not ours and not file.is_dir():
            yield file


def read(path: Path, progress: Callable[[float], None] = lambda share: None) -> _native.Profile:
    """Raises `_native.Unreadable`, with the cause."""
    try:
        with open(path, "rb") as file:
            return _read(file, progress)
    except bounded.TooLarge as error:
        raise _native.Unreadable(str(error)) from None
    except zlib.error as error:
        raise _native.Unreadable(f"its gzip data is broken ({error})") from None
    except OSError as error:
        raise _native.Unreadable(error.strerror) from None


def _read(file: io.BufferedReader, progress: Callable[[float], None]) -> _native.Profile:
    size = os.fstat(file.fileno()).st_size
    pieces = _pieces(file)
    start = next(pieces, b"")
    for kind, (offset, mark) in _ARCHIVES.items():
        if start.startswith(mark, offset) and not start.startswith(_JSON_STARTS):
            raise _native.Unreadable(f"it is {kind}. Unpack it first")
    reader, unpacked = _native.TraceReader(), 0
    encoding = json.detect_encoding(start[:4])
    for piece in codecs.iterdecode(itertools.chain([start], pieces), encoding, errors="replace"):
        reader.feed(piece)
        unpacked += len(piece)
        # A pipe has neither a size nor a position.
        packed = file.tell() if size else unpacked
        _check_size(unpacked, packed, max(size, packed))
        progress(packed / max(size, packed))
    return reader.finish()


def _pieces(file: io.BufferedReader) -> Iterator[bytes]:
    """A gzip file that was cut short gives what it has. The reader then finds that it ends early."""
    if not file.peek(2).startswith(bounded.GZIP_MARK[:2]):
        yield from iter(lambda: file.read(bounded.PIECE_BYTES), b"")
        return
    unpacker = bounded.Unpacker(file)
    with contextlib.suppress(EOFError):
        while unpacker.has_member():
            yield from unpacker.member()


def warn_of_damage(path: Path, profile: _native.Profile) -> None:
    if profile.cut_short:
        log.say(f"{path} ends early. Every whole event in it is imported")
    for count, problem in (
        (profile.unreadable, "could not be read, in whole or in part"),
        (profile.untimed, "have no time, and are left out"),
        (profile.mistimed, "have a length that cannot be true, and are cut"),
    ):
        if count:
            log.say(f"{path} is damaged: {count:,} of its events {problem}")


def _check_size(unpacked: int, packed: int, size: int) -> None:
    """Judged by the file's start, so as not to unpack all that it would take to be sure."""
    if (unpacked * size // packed if unpacked > bounded.UNPACKED_ALLOWANCE else size) > _MAX_UNPACKED_BYTES:
        raise _native.Unreadable(f"it unpacks to over the limit of {_MAX_UNPACKED_BYTES >> 30} GiB")
