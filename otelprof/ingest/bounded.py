"""Reads files within limits, so that a small or damaged one cannot exhaust the reader."""

import errno
import io
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

GZIP_MARK = b"\x1f\x8b\x08"
PIECE_BYTES = 2**20
# zlib copies the input that it has not used yet, so input comes in smaller pieces than output.
_PACKED_PIECE_BYTES = 2**16
# Real traces and rows pack 10 to 50 times.
_MAX_PACKING = 200
# Any file may unpack to this size, however well it packs.
UNPACKED_ALLOWANCE = 16 * 2**20


class TooLarge(ValueError):
    """The message is the cause, for the user."""


def open_regular(path: Path) -> io.BufferedReader:
    """Raises `OSError` for a pipe or a device, which may block or never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    return open(path, "rb")


def read_whole(path: Path, max_bytes: int) -> bytes:
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise TooLarge(f"it is over the limit of {max_bytes >> 20:,} MiB")
        return file.read()


class Unpacker:
    """Unpacks a gzip stream one member at a time. The stream may be a pipe, unless members are skipped."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._unused = b""
        self._read_bytes = self._unpacked_bytes = self._member_start = 0

    def _has_input(self) -> bool:
        if not self._unused:
            self._unused = self._file.read(_PACKED_PIECE_BYTES)
            self._read_bytes += len(self._unused)
        return bool(self._unused)

    def has_member(self) -> bool:
        # gzip allows zeros as padding after a member.
        while self._has_input():
            self._unused = self._unused.lstrip(b"\0")
            if self._unused:
                return True
        return False

    def member(self) -> Iterator[bytes]:
        """Raises `zlib.error` if the member is damaged, `EOFError` if it is cut short, or `TooLarge`."""
        self._member_start = self._read_bytes - len(self._unused)
        inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS + 16)
        while not inflater.eof:
            has_input = self._has_input()
            piece = inflater.decompress(self._unused, PIECE_BYTES)
            if not (piece or has_input):
                raise EOFError
            self._unused = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            self._unpacked_bytes += len(piece)
            if self._unpacked_bytes > max(UNPACKED_ALLOWANCE, _MAX_PACKING * self._read_bytes):
                raise TooLarge(f"it unpacks to over {_MAX_PACKING} times its size")
            if piece:
                yield piece

    def skip_damaged_member(self) -> None:
        """Goes to the next bytes that look like a member's start, or to the end."""
        position = self._member_start + 1
        while True:
            self._file.seek(position)
            window = self._file.read(_PACKED_PIECE_BYTES)
            found = window.find(GZIP_MARK)
            if found >= 0 or len(window) < _PACKED_PIECE_BYTES:
                self._unused = window[found:] if found >= 0 else b""
                self._read_bytes = position + len(window)
                return
            # The mark may lie across two windows.
            position += len(window) - len(GZIP_MARK)
