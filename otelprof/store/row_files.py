"""Reads one file of rows, which is lines of JSON in gzip members. Damage costs only the rows that it hits."""

import functools
import io
import operator
import types
import typing
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from otelprof.core import log
from otelprof.sources import bounded

# Each costs an exception or a search, so a file that has more is given up.
_MAX_DAMAGED_MEMBERS = 100
_MAX_DAMAGED_LINES = 100_000
# The range of SQL's BIGINT.
_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Row = TypeVar("_Row")


def warn(file: Path, cause: object) -> None:
    log.say_once(str(file), f"{file} cannot be read whole: {cause}")


def read(file: Path, is_finished: bool) -> bytes:
    """The whole lines of every member that is sound. The lines themselves are not checked."""
    texts: list[bytes] = []
    try:
        with bounded.open_regular(file) as opened:
            for text in _members(bounded.Unpacker(opened), file, is_finished):
                texts.append(text)
    except (OSError, bounded.TooLarge) as error:
        warn(file, getattr(error, "strerror", None) or error)
    return b"".join(texts)


def _members(unpacker: bounded.Unpacker, file: Path, is_finished: bool) -> Iterator[bytes]:
    damaged = 0
    while damaged < _MAX_DAMAGED_MEMBERS and unpacker.has_member():
        text = io.BytesIO()
        try:
            text.writelines(unpacker.member())
        except zlib.error:
            # The checksum covers a whole member, so none of its rows can be trusted.
            warn(file, "a part of it is damaged, and that part's rows are left out")
            unpacker.skip_damaged_member()
            damaged += 1
            continue
        except EOFError:
            # A job that is running may be writing the end.
            if is_finished:
                warn(file, "it is cut short")
            text.truncate(text.getvalue().rfind(b"\n") + 1)
        yield text.getvalue()
        if text.getvalue()[-1:] not in (b"", b"\n"):
            # Otherwise a damaged last line would take the next member's first line with it.
            yield b"\n"


def decode(text: bytes, kind: type[_Row], file: Path) -> list[_Row]:
    """The rows of the lines that are sound."""
    try:
        rows: list[_Row] = _decoder(kind).decode_lines(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return [row for row, _ in sound_lines(text, kind, file)]
    return rows


def sound_lines(text: bytes, kind: type[_Row], file: Path) -> Iterator[tuple[_Row, bytes]]:
    """Each line that holds a row, with that row."""
    decoder, damaged = _decoder(kind), 0
    for line in io.BytesIO(text):
        try:
            yield decoder.decode(line), line
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            damaged += 1
            if not line.isspace():
                warn(file, f"each line that is damaged is left out. Of the first: {str(error)[:200]}")
            if damaged == _MAX_DAMAGED_LINES:
                return


def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(_with_bounded_integers(kind))


@functools.cache
def _with_bounded_integers(kind: Any) -> Any:
    """The same type, with `_Integer` for every `int` in it. JSON's own numbers can have any size."""
    if kind is int:
        return _Integer
    if arguments := tuple(map(_with_bounded_integers, typing.get_args(kind))):
        origin = typing.get_origin(kind)
        return functools.reduce(operator.or_, arguments) if origin is types.UnionType else origin[arguments]
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        fields = [
            (
                field.name,
                _with_bounded_integers(field.type),
                msgspec.field(default=field.default, default_factory=field.default_factory),  # type: ignore[call-overload]
            )
            for field in msgspec.structs.fields(kind)
        ]
        return msgspec.defstruct(kind.__name__, fields, bases=(kind,))
    return kind
