"""Appends one table's rows to its numbered files."""

import gzip
from collections import deque
from pathlib import Path
from typing import NamedTuple

from otelprof.daemon.appending import append_whole
from otelprof.export.report import ExportCounts
from otelprof.ingest.stored import table_files

_MAX_WAITING_BYTES = 8 * 2**20
_ROWS_A_FILE = 25_000
_FILE_BYTES = 5 * 2**20
# The files of rows hold at least the last 100,000 steps.
_FILES = {"rows": 5, "ops": 4}
_LOSSES = {"rows": "history_rows", "ops": "op_rows"}


class Piece(NamedTuple):
    # Lines of JSON, which may be in gzip members already.
    content: bytes
    rows: int
    is_packed: bool = False


class RowAppender:
    """When the last file is full, the oldest is deleted, unless they are those of an import.

    One thread adds rows, and another appends them, because the disk may hang.
    """

    def __init__(self, kind: str, counts: ExportCounts, is_live: bool) -> None:
        self._kind, self._counts, self._is_live = kind, counts, is_live
        self._waiting: deque[Piece] = deque()
        self._file: int | None = None
        self._rows_in_file = 0

    @property
    def waiting_bytes(self) -> int:
        return sum(len(piece.content) for piece in list(self._waiting))

    def add(self, piece: Piece) -> None:
        if not self._is_live or self.waiting_bytes < _MAX_WAITING_BYTES:
            self._counts.add_pending_rows(_LOSSES[self._kind], piece.rows)
            self._waiting.append(piece)
        else:
            self._counts.add_dropped(_LOSSES[self._kind], "queue_full", piece.rows)

    def append(self, summary: Path) -> None:
        """Raises `OSError` if the file cannot be written. Those rows are then lost."""
        pieces = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not (rows := sum(piece.rows for piece in pieces)):
            return
        if self._file is None:
            # An exporter that died may have left half a row.
            self._file = max(table_files.numbered(summary, self._kind), default=-1) + 1
        path, content = (
            table_files.path_of(summary, self._kind, self._file),
            b"".join(piece.content for piece in pieces),
        )
        try:
            summary.parent.mkdir(parents=True, exist_ok=True)
            append_whole(path, content if pieces[0].is_packed else gzip.compress(content, compresslevel=1))
        except OSError:
            self._counts.add_dropped(_LOSSES[self._kind], "unwritable", rows)
            raise
        finally:
            self._counts.add_pending_rows(_LOSSES[self._kind], -rows)
        self._rows_in_file += rows
        if path.stat().st_size >= _FILE_BYTES or self._rows_in_file >= _ROWS_A_FILE:
            self._file, self._rows_in_file = self._file + 1, 0
            if self._is_live:
                self._delete_the_oldest(summary)

    def _delete_the_oldest(self, summary: Path) -> None:
        for oldest in list(table_files.numbered(summary, self._kind).values())[: 1 - _FILES[self._kind]]:
            oldest.unlink()
            # Coarse rows stand in for the steps, so only ops are lost.
            if self._kind == "ops":
                self._counts.add_dropped("op_files", "rotated")
