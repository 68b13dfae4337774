"""Reads one file of rows, which is lines of JSON in gzip members. Damage costs only the rows that it hits."""

import functools
import io
import operator
import types
import typing
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from otelprof.core import log
from otelprof.ingest import bounded
from otelprof.tables.site import Site

# Each costs an exception or a search, so a file that has more is given up.
_MAX_DAMAGED_MEMBERS = 100
_MAX_DAMAGED_LINES = 100_000
# The range of SQL's BIGINT.
_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Row = TypeVar("_Row")
SiteDecoder = Callable[[type, Any], Site]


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
    if is_finished and not unpacker.has_member():
        warn(file, "it is empty")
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
        lines = text.getvalue()
        yield lines
        if lines[-1:] not in (b"", b"\n"):
            # Otherwise a damaged last line would take the next member's first line with it.
            yield b"\n"


def decode(text: bytes, kind: type[_Row], file: Path, decode_site: SiteDecoder) -> list[_Row]:
    """The rows of the lines that are sound."""
    decoder = _decoder(typing.cast(Any, kind), decode_site)
    try:
        rows: list[_Row] = decoder.decode_lines(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return list(_of_sound_lines(text, decoder, file))
    return rows


def _of_sound_lines(text: bytes, decoder: "msgspec.json.Decoder[_Row]", file: Path) -> Iterator[_Row]:
    damaged = 0
    for line in io.BytesIO(text):
        try:
            yield decoder.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            damaged += 1
            if not line.isspace():
                warn(file, f"each line that is damaged is left out. Of the first: {str(error)[:200]}")
            if damaged == _MAX_DAMAGED_LINES:
                return


@functools.cache
def _decoder(kind: Any, decode_site: SiteDecoder) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(_with_bounded_integers(kind), dec_hook=decode_site)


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
