import contextlib
import decimal
import json
import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import click

from otelprof.cli import runs
from otelprof.core import log
from otelprof.core.errors import QueryError
from otelprof.views.terminal import Terminal

_LONGEST_CELL = 500
_MAX_COLUMNS = 1000
_COLUMNS = "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE NOT internal"


@click.command()
@click.argument("path", metavar="RUN")
@click.argument("sql", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**62),
    default=200,
    show_default=True,
    metavar="N",
    help="The most rows.",
)
def query(path: str, sql: str | None, as_json: bool, limit: int) -> None:
    """Run one read-only query of a run's tables. With no SQL, describe them.

    RUN is a run's folder, a folder of runs (all are taken), or a torch.profiler trace file. It may be a URL.
    """
    import duckdb

    from otelprof.reading.query import LoadedRun
    from otelprof.reading.tables import TABLES

    with runs.explained():
        run = LoadedRun([path], with_spans="spans" in (sql or "").lower())
        try:
            statement = _COLUMNS if sql is None else sql
            # DuckDB's own limit leaves out single values, such as one long text, and fetched rows.
            with _growth_limited(2 * run.memory_limit(statement)):
                relation = run.sql(statement)
                names = [column[0] for column in relation.description]
                rows = relation.limit(limit + 1 if sql is not None else _MAX_COLUMNS).fetchall()
        except (duckdb.OutOfMemoryException, MemoryError):
            raise runs.Unusable(
                "the query has reached its limit on memory. Select fewer rows or columns, or query the files "
                "of `otelprof export --format parquet`"
            ) from None
        except (duckdb.Error, QueryError) as error:
            raise runs.Unusable("\n".join(map(log.printable, str(error).splitlines()))) from None
    out = Terminal(stderr=False)
    if sql is None:
        tables = {name: {column: kind for table, column, kind in rows if table == name} for name in TABLES}
        described = [
            {"table": name, "row": TABLES[name].meaning, "columns": own} for name, own in tables.items()
        ]
        if as_json:
            click.echo(json.dumps(described, indent=2))
        for name, own in () if as_json else tables.items():
            out.line(f"{name}: {TABLES[name].meaning}", "bold")
            out.indented(", ".join(f"{column} {kind}" for column, kind in own.items()), by=2, style="")
        return
    if as_json:
        keys = [name if names.index(name) == at else f"{name}_{at}" for at, name in enumerate(names)]
        click.echo(
            json.dumps([dict(zip(keys, map(_plain, row), strict=True)) for row in rows[:limit]], indent=2)
        )
    else:
        cells = [list(map(log.printable, names)), *([_cell(value) for value in row] for row in rows[:limit])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    if len(rows) > limit:
        log.say(f"the output is cut to its first {limit:,} rows. Give --limit a larger number to see more")


@contextlib.contextmanager
def _growth_limited(more_bytes: int) -> Iterator[None]:
    """Makes allocations fail once the process has grown by this much."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    used_kib = re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    if used_kib:
        limit = int(used_kib[1]) * 1024 + more_bytes
        resource.setrlimit(
            resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
        )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, float | decimal.Decimal):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def _cell(value: object) -> str:
    text = log.printable("NULL" if value is None else str(value))
    return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
