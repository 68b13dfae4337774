"""The tables that SQL sees.

Each is a query over files of JSON lines, which are written when it is first used.
"""

import concurrent.futures
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import duckdb
import msgspec

from otelprof.findings import analysis, claims
from otelprof.model.run import Process, Run
from otelprof.store import traces
from otelprof.store.history import StoredTables

_ENCODER = msgspec.json.Encoder()


@dataclass(frozen=True)
class _Source:
    """Lines of JSON for each process, and the SQL type of each of their keys."""

    # The last argument asks to leave out damaged lines, where finding those takes extra time.
    lines: Callable[[Run, Process, bool], Iterable[bytes]]
    types: dict[str, str]
    # The keys that every sound line has.
    required: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    meaning: str
    source: str
    columns: str
    has_rank: bool = True


def _types(**keys: str) -> dict[str, str]:
    return {
        key: kind.replace("TIMES", "MAP(VARCHAR, BIGINT)")
        for kind, own in keys.items()
        for key in own.split()
    }


def _spans(run: Run, process: Process, is_checked: bool) -> Iterator[bytes]:
    # Every start of otelprof in one process writes to the same files.
    if process is next(
        each for each in run.by_rank[process.rank] if (each.host, each.pid) == (process.host, process.pid)
    ):
        for file in process.tables.trace_files():
            for _, line in traces.lines_of(file):
                yield _ENCODER.encode_lines(
                    msgspec.structs.asdict(span)
                    | {"attributes": {each.key: each.value.plain() for each in span.attributes}}
                    for span in traces.spans_in(line, traces.Span, file)
                )


def _findings(run: Run, process: Process, is_checked: bool) -> Iterator[bytes]:
    if process is run.first:
        yield _ENCODER.encode_lines(map(analysis.published, claims.of_run(run)))


def _process(run: Run, process: Process, is_checked: bool) -> Iterator[bytes]:
    yield _ENCODER.encode_lines([{key: getattr(process, key) for key in _SOURCES["processes"].types}])


_SOURCES = {
    "steps": _Source(
        lambda run, process, is_checked: cast(StoredTables, process.tables).steps_as_json(is_checked),
        _types(
            VARCHAR="name outcome",
            BIGINT="number steps end_unix_ns time_ns longest_ns cpu_ns device_ns resident_bytes device_bytes "
            "elements input_tokens output_tokens",
            TIMES="phases_ns waits_ns",
        )
        | {"lines": "VARCHAR[][]", "collectives": "VARCHAR[][]"},
        ("name", "number", "end_unix_ns", "time_ns"),
    ),
    "ops": _Source(
        lambda run, process, is_checked: cast(StoredTables, process.tables).ops_as_json(is_checked),
        _types(
            VARCHAR="name outcome op caller shapes dtypes module site library_site phase",
            BIGINT="number calls host_ns device_ns flops bytes",
        ),
        ("name", "number", "op", "calls", "host_ns"),
    ),
    "spans": _Source(
        _spans,
        _types(
            VARCHAR="trace_id span_id parent_span_id name",
            BIGINT="start_time_unix_nano end_time_unix_nano",
            JSON="attributes",
        ),
    ),
    "findings": _Source(
        _findings,
        _types(VARCHAR="kind title advice subject site trace_id", DOUBLE="share")
        | dict.fromkeys(("steps", "ranks", "interval_unix_ns"), "BIGINT[]"),
    ),
    "processes": _Source(
        _process,
        _types(
            VARCHAR="service scheduler_id host torch_version device_name",
            BIGINT="pid world_size start_unix_ns threads",
            BOOLEAN="finished",
        ),
    ),
}
_OWNER = "STRUCT(filename VARCHAR, run_id VARCHAR, attempt BIGINT, rank BIGINT, owner_pid BIGINT)"
_SHORT = r"regexp_replace({}, '^.*/([^/]*:\d+ in )(?:.*<locals>\.)?', '\1')"
# The shortest time of any rank for a call is its transfer, and the rest is waiting.
_COLLECTIVES = """
  name, number, process_group, kind, calls, bytes, time_ns - transfer_ns AS wait_ns, transfer_ns, time_ns
FROM (
  WITH sums AS (
    SELECT run_id, attempt, rank, name, number, own[1] AS process_group, own[2] AS kind,
      own[4]::BIGINT AS calls, own[5]::BIGINT AS bytes, nullif(own[6]::BIGINT, 0) AS time_ns,
      own[7]::BIGINT[] AS times
    FROM (SELECT *, unnest(collectives) AS own FROM source)),
  shortest AS (
    SELECT run_id, attempt, name, number, process_group, kind, calls, place, min(time) AS time
    FROM (SELECT *, unnest(times) AS time, generate_subscripts(times, 1) AS place FROM sums)
    WHERE kind NOT IN ('send', 'recv', 'send_recv') GROUP BY ALL HAVING count(DISTINCT rank) > 1)
  FROM sums
  LEFT JOIN (SELECT * EXCLUDE (place, time), try_cast(sum(time) AS BIGINT) AS transfer_ns
    FROM shortest GROUP BY ALL)
  USING (run_id, attempt, name, number, process_group, kind, calls))"""
TABLES = {
    "steps": Table(
        "A step, or several whose own rows are gone. Times are sums",
        "steps",
        "name, number, coalesce(steps, 1) AS steps, nullif(end_unix_ns, 0) AS end_unix_ns, time_ns, "
        "coalesce(outcome, '') AS outcome, coalesce(longest_ns, time_ns) AS longest_ns, cpu_ns, device_ns, "
        "try_cast(coalesce(list_sum(map_values(waits_ns)), 0) AS BIGINT) AS host_wait_ns, resident_bytes, "
        "device_bytes, elements AS input_elements, input_tokens, output_tokens, pid FROM source",
    ),
    "phases": Table(
        "The time of a row of steps in one phase",
        "steps",
        "name, number, unnest(map_keys(phases_ns)) AS phase, unnest(map_values(phases_ns)) AS time_ns, "
        "coalesce(outcome, '') AS outcome, pid FROM source",
    ),
    "samples": Table(
        "The time for which stack samples found a row of steps at one line",
        "steps",
        "name, number, site.file, try_cast(site.line AS BIGINT) AS line, site.function, own[3] AS thread, "
        "own[6]::BIGINT AS time_ns, own[4] AS phase, coalesce(outcome, '') AS outcome, pid "
        r"FROM (SELECT *, regexp_extract(own[1], '^(.*):(\d+) in (.*)$', ['file', 'line', 'function']) "
        "AS site FROM (SELECT *, unnest(lines) AS own FROM source))",
    ),
    "ops": Table(
        "A recorded step's calls of one op with the same inputs, module and line. host_ns is self time",
        "ops",
        f"name, number, op, shapes, dtypes, module, {_SHORT.format('site')} AS site, calls, host_ns, "
        f"device_ns, flops, bytes, phase, caller, {_SHORT.format('library_site')} AS library_site, "
        r"regexp_extract(source.site, '^(.*):\d+ in ', 1) AS file, outcome, pid FROM source",
    ),
    "collectives": Table(
        "The collectives of one kind and group in a row of steps",
        "steps",
        _COLLECTIVES,
    ),
    "spans": Table(
        "A span of a kept trace",
        "spans",
        "trace_id, span_id, nullif(parent_span_id, '') AS parent_span_id, name, "
        "attributes->>'/otelprof.kind' AS kind, start_time_unix_nano AS start_unix_ns, "
        "end_time_unix_nano AS end_unix_ns, "
        "end_time_unix_nano - start_time_unix_nano AS time_ns, attributes, pid FROM source",
    ),
    "findings": Table(
        "A finding, as in the summary. The most important come first",
        "findings",
        "kind, title, advice, share, steps, ranks, trace_id, subject, site, interval_unix_ns FROM source",
        has_rank=False,
    ),
    "processes": Table(
        "A process of a run", "processes", f"{', '.join(_SOURCES['processes'].types)} FROM source"
    ),
}


class Loader:
    def __init__(self, runs: list[Run], scratch: Path) -> None:
        self._owners = [(run, process) for run in runs for process in run.processes]
        self._scratch = scratch
        self._damaged_sources: set[str] = set()

    def load(self, connection: duckdb.DuckDBPyConnection, name: str, with_rows: bool) -> None:
        """Lines are checked one by one only once DuckDB has failed on some, because checking is slow."""
        source_name = TABLES[name].source
        try:
            self._create(connection, name, with_rows)
        except (duckdb.InvalidInputException, duckdb.DataError):
            if source_name in self._damaged_sources:
                raise
            self._damaged_sources.add(source_name)
            shutil.rmtree(self._scratch / source_name)
            self._create(connection, name, with_rows)

    def _create(self, connection: duckdb.DuckDBPyConnection, name: str, with_rows: bool) -> None:
        table, source = TABLES[name], _SOURCES[TABLES[name].source]
        owners = self._owners if with_rows else []
        is_checked = table.source in self._damaged_sources
        folder = self._scratch / (table.source if with_rows else "empty")
        if not folder.exists():
            folder.mkdir()
            (folder / "none").touch()

            def write(index: int) -> None:
                with open(folder / str(index), "wb") as out:
                    out.writelines(source.lines(*owners[index], is_checked))

            # zlib and the disk do not need the GIL.
            with concurrent.futures.ThreadPoolExecutor(2) as threads:
                list(threads.map(write, range(len(owners))))
        is_sound = " AND ".join(["true", *(f"{key} IS NOT NULL" for key in source.required)])
        # DuckDB refuses a few lines that pass the check, such as those that repeat a key, so it then skips.
        on_damage = "false" if is_checked else "error('a line lacks a key')"
        connection.execute(
            f"""CREATE TABLE {name} AS WITH
            owners AS (SELECT unnest($owners::{_OWNER}[], recursive := true)),
            source AS (
              SELECT *{"" if "pid" in source.types else ", owner_pid AS pid"}
              FROM read_json($files, format = 'newline_delimited', filename = true, columns = {source.types},
                ignore_errors = {is_checked})
              JOIN owners USING (filename)
              WHERE CASE WHEN {is_sound} THEN true ELSE {on_damage} END)
            SELECT run_id, {"attempt, rank, " * table.has_rank}{table.columns}""",
            {
                "files": [str(folder / str(at)) for at in ("none", *range(len(owners)))],
                "owners": [
                    {
                        "filename": str(folder / str(at)),
                        "run_id": each.run_id,
                        "attempt": each.attempt,
                        "rank": each.rank,
                        "owner_pid": each.pid,
                    }
                    for at, (_, each) in enumerate(owners)
                ],
            },
        )
