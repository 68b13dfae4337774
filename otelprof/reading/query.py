"""`otelprof.load`, and SQL over a run's tables."""

import functools
import os
import re
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from otelprof.analysis.summary import of_run as analysis
from otelprof.analysis.summary.schema import as_json
from otelprof.core.errors import QueryError
from otelprof.reading import opening
from otelprof.reading.tables import TABLES, Loader
from otelprof.tables.run import Run

_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
_LOCKED = (
    "SET GLOBAL python_enable_replacements = false; SET enable_external_access = false; "
    "SET lock_configuration = true"
)
_ONLY_SELECT = "a query is one SELECT statement, and cannot write"
# What queries may use besides their tables. Joins and sorts of larger tables get as much again as those take.
_QUERY_BYTES = 2 * 2**30


class _Database(NamedTuple):
    connection: duckdb.DuckDBPyConnection
    query_bytes: int


class LoadedRun:
    """A run, or all the runs in a folder."""

    def __init__(self, names: Sequence[str | os.PathLike[str]], with_spans: bool = True) -> None:
        self._opened = source = opening.Source(names, every_run=True)
        weakref.finalize(self, source.close)
        source.refresh()
        folder = source.enter_context(opening.as_folder(source.paths, 0 if with_spans else None))
        self._runs: list[Run] = opening.all_runs(folder, source.fetch)
        scratch = self._opened.enter_context(tempfile.TemporaryDirectory(prefix="otelprof-"))
        self._loader = Loader(self._runs, Path(scratch))
        self._databases: dict[frozenset[str], _Database] = {}

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What `otelprof summary --json` prints. For a folder of runs, it is of the latest."""
        return as_json(analysis.analyse(self._runs[0]))

    def sql(self, query: str) -> duckdb.DuckDBPyRelation:
        """One `SELECT`, as a DuckDB relation. Raises `QueryError` for any other statement.

        The relation raises `duckdb.TransactionException` if it would write, and `duckdb.OutOfMemoryException`
        if it needs over 2 GiB besides its tables, or as much again as they take if that is more.
        """
        # Each query has its own transaction, because an error ends the one in which it happens.
        cursor = self._database_for(query).connection.cursor().execute("BEGIN TRANSACTION READ ONLY")
        try:
            return cursor.sql(query)
        except duckdb.TransactionException:
            raise QueryError(_ONLY_SELECT) from None

    def memory_limit(self, query: str) -> int:
        """The bytes that this query may use besides its tables, which this loads."""
        return self._database_for(query).query_bytes

    def _database_for(self, query: str) -> _Database:
        statements = duckdb.connect(config=_OFFLINE).extract_statements(query)
        # DuckDB itself makes several of one `PIVOT`.
        if (
            not statements
            or statements[-1].type != duckdb.StatementType.SELECT
            or (len(statements) > 1 and ";" in query.rstrip("; \n"))
        ):
            raise QueryError(_ONLY_SELECT)
        # Files cannot be read again once that has been forbidden, so each set of tables has its own database.
        names = frozenset(re.findall(r"\w+", query.lower())).intersection(TABLES)
        if names not in self._databases:
            self._databases[names] = _locked(self._connect(names))
        return self._databases[names]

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


def _locked(connection: duckdb.DuckDBPyConnection) -> _Database:
    ((table_bytes,),) = connection.execute("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall()
    query_bytes = max(_QUERY_BYTES, table_bytes)
    connection.execute(f"SET memory_limit = '{table_bytes + query_bytes}B'; {_LOCKED}")
    return _Database(connection, query_bytes)


def load(path: str | os.PathLike[str]) -> LoadedRun:
    """Opens a run's folder, a folder of runs, or trace files. Each may be a URL. It needs no torch.

    run = otelprof.load("otelprof-out")
    run.sql("SELECT rank, sum(time_ns) / sum(steps) FROM steps GROUP BY rank").df()
    """
    return LoadedRun([path])
