"""`otelprof.load`, and SQL over a run's tables."""

import functools
import json
import os
import re
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from otelprof.core.errors import QueryError
from otelprof.findings import analysis
from otelprof.model.run import Run
from otelprof.reading import opening
from otelprof.reading.tables import TABLES, Loader

_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_LOCKED = (
    "SET python_enable_replacements = false; SET enable_external_access = false; "
    "SET lock_configuration = true"
)


class LoadedRun:
    """A run, or all the runs in a folder."""

    def __init__(self, names: Sequence[str | os.PathLike[str]], with_spans: bool = True) -> None:
        self._opened = source = opening.Source(names, every_run=True)
        weakref.finalize(self, source.close)
        source.refresh()
        self._paths = source.paths
        folder = source.enter_context(opening.as_folder(source.paths, 0 if with_spans else None))
        self._runs: list[Run] = opening.all_runs(folder, source.fetch)
        scratch = self._opened.enter_context(tempfile.TemporaryDirectory(prefix="otelprof-"))
        self._loader = Loader(self._runs, Path(scratch))
        self._connections: dict[frozenset[str], duckdb.DuckDBPyConnection] = {}

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What `otelprof summary --json` prints. For a folder of runs, it is of the latest."""
        is_file = self._paths and opening.are_trace_files(self._paths)
        found = analysis.analyse(opening.read_trace_files(self._paths) if is_file else self._runs[0])
        return dict(json.loads(msgspec.json.encode(found)))

    def sql(self, query: str) -> duckdb.DuckDBPyRelation:
        """One `SELECT`, as a DuckDB relation. Raises `QueryError` for any other statement."""
        statements = duckdb.connect(config=_OFFLINE).extract_statements(query)
        # DuckDB itself makes several of one `PIVOT`.
        if (
            not statements
            or statements[-1].type != duckdb.StatementType.SELECT
            or (len(statements) > 1 and ";" in query.rstrip("; \n"))
        ):
            raise QueryError("a query is one SELECT statement, and cannot write")
        # Files cannot be read again once that has been forbidden, so each set of tables has its own database.
        names = frozenset(re.findall(r"\w+", query.lower())).intersection(TABLES)
        if names not in self._connections:
            self._connections[names] = self._connect(names).execute(_LOCKED)
        return self._connections[names].sql(query)

    def write_parquet(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in TABLES:
            self._connect(frozenset([name])).table(name).write_parquet(
                str(folder.absolute() / f"{name}.parquet")
            )

    def _connect(self, names: frozenset[str]) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config=_OFFLINE)
        connection.execute("SET enable_progress_bar = false")
        for name in TABLES:
            self._loader.load(connection, name, with_rows=name in names)
        return connection


def load(path: str | os.PathLike[str]) -> LoadedRun:
    """Opens a run's folder, a folder of runs, or trace files. Each may be a URL. It needs no torch.

    run = otelprof.load("otelprof-out")
    run.sql("SELECT rank, sum(time_ns) / sum(steps) FROM steps GROUP BY rank").df()
    """
    return LoadedRun([path])
