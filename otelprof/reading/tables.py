"""The tables that SQL sees. They are a run's own tables, which DuckDB takes as lines of JSON."""

import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import duckdb
import msgspec

from otelprof.analysis.summary import findings
from otelprof.ingest.stored import traces
from otelprof.ingest.stored.table_files import StoredTables
from otelprof.tables.process import Process
from otelprof.tables.run import Run
from otelprof.tables.site import Site


@functools.lru_cache(maxsize=4096)
def _site_as_json(site: Site) -> dict[str, object]:
    return {"file": site.file, "line": site.line or None, "function": site.function, "shown": str(site)}


_ENCODER = msgspec.json.Encoder(enc_hook=_site_as_json)
_SITE = "STRUCT(file VARCHAR, line BIGINT, function VARCHAR, shown VARCHAR)"
_ROWS_A_WRITE = 10_000
_THREADS = 2
_Owner = tuple[Run, Process]


@dataclass(frozen=True)
class _Source:
    """The rows of each process, and the SQL type of each of their keys."""

    rows: Callable[[Run, Process], Iterable[object]]
    types: dict[str, str]


@dataclass(frozen=True)
class Table:
    meaning: str
    source: str
    columns: str
    has_rank: bool = True


def _types(**keys: str) -> dict[str, str]:
    return {
        key: kind.replace("TIMES", "MAP(VARCHAR, BIGINT)").replace("SITE", _SITE)
        for kind, own in keys.items()
        for key in own.split()
    }


def _stored(process: Process) -> StoredTables:
    """Trace files are imported first, so every run that is queried is a stored one."""
    return cast(StoredTables, process.tables)


def _spans(run: Run, process: Process) -> Iterator[object]:
    # Every start of otelprof in one process writes to the same files.
    if process is next(
        each for each in run.by_rank[process.rank] if (each.host, each.pid) == (process.host, process.pid)
    ):
        for file in process.tables.trace_files():
            for _, line in traces.lines_of(file):
                for span in traces.spans_in(line, traces.Span, file):
                    attributes = {attribute.key: attribute.value.plain() for attribute in span.attributes}
                    yield msgspec.structs.asdict(span) | {"attributes": attributes}


def _samples(run: Run, process: Process) -> Iterator[object]:
    for row in process.tables.steps():
        for line in row.lines:
            yield msgspec.structs.asdict(line) | {
                "name": row.name,
                "number": row.number,
                "outcome": row.outcome,
            }


def _profile(run: Run, process: Process) -> Iterator[object]:
    """Each time is rounded so that the running sum stays exact."""
    host_ns = device_ns = 0.0
    for part, steps, place, cost in process.profile.rows():
        of_steps = (
            {key: getattr(steps, key) for key in ("name", "number", "steps", "outcome")} if steps else {}
        )
        times = {
            "host_ns": round(host_ns + cost.host_ns) - round(host_ns),
            "device_ns": round(device_ns + cost.device_ns) - round(device_ns),
        }
        host_ns, device_ns = host_ns + cost.host_ns, device_ns + cost.device_ns
        yield {
            "part": part,
            **of_steps,
            **{key: value for key, value in place._asdict().items() if value},
            **times,
        }


def _findings(run: Run, process: Process) -> Iterable[object]:
    return [candidate.published() for candidate in findings.of_run(run)] if process is run.first else ()


def _process(run: Run, process: Process) -> Iterator[object]:
    yield {key: getattr(process, key) for key in _SOURCES["processes"].types}


_SOURCES = {
    "steps": _Source(
        lambda run, process: process.tables.steps(),
        _types(
            VARCHAR="name outcome",
            BIGINT="number steps end_unix_ns time_ns longest_ns cpu_ns device_ns resident_bytes device_bytes "
            "elements input_tokens output_tokens",
            TIMES="phases_ns waits_ns",
        )
        | {"collectives": "VARCHAR[][]"},
    ),
    "samples": _Source(
        _samples, _types(VARCHAR="name outcome thread phase", BIGINT="number time_ns", SITE="site")
    ),
    "ops": _Source(
        lambda run, process: process.tables.ops(),
        _types(
            VARCHAR="name outcome op caller shapes dtypes module phase",
            BIGINT="number calls host_ns device_ns flops bytes",
            SITE="site library_site",
        ),
    ),
    "profile": _Source(
        _profile,
        _types(
            VARCHAR="part name outcome phase module op kernel",
            BIGINT="number steps host_ns device_ns",
            SITE="site library_site",
        ),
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
        _types(VARCHAR="kind title advice subject trace_id", DOUBLE="share", SITE="site")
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


def _or(default: str, columns: str) -> str:
    """A row leaves out the fields that have their defaults."""
    return ", ".join(f"coalesce({column}, {default}) AS {column}" for column in columns.split())


_EMPTY = "''"
# A row without an end was made from a summary, which has only its time.
_ZERO_IF_STORED = "CASE WHEN source.end_unix_ns <> 0 THEN 0 END"
_OWNER = (
    "STRUCT(filename VARCHAR, run_id VARCHAR, attempt BIGINT, rank BIGINT, owner_pid BIGINT, "
    "has_device_time BOOLEAN)"
)
_FAIL_ON_A_LOST_KEY = """WHERE CASE
  WHEN number IS NULL OR name IS NULL OR end_unix_ns IS NULL OR time_ns IS NULL
  THEN error('a line lacks a key') ELSE true END"""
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
        "coalesce(outcome, '') AS outcome, coalesce(longest_ns, time_ns) AS longest_ns, "
        f"{_or(_ZERO_IF_STORED, 'cpu_ns')}, "
        f"CASE WHEN has_device_time THEN coalesce(device_ns, {_ZERO_IF_STORED}) END AS device_ns, "
        "try_cast(coalesce(list_sum(map_values(waits_ns)), 0) AS BIGINT) AS host_wait_ns, "
        f"{_or(_ZERO_IF_STORED, 'resident_bytes device_bytes')}, "
        f"coalesce(elements, {_ZERO_IF_STORED}) AS input_elements, "
        f"{_or(_ZERO_IF_STORED, 'input_tokens output_tokens')}, pid FROM source",
    ),
    "phases": Table(
        "The time of a row of steps in one phase",
        "steps",
        "name, number, unnest(map_keys(phases_ns)) AS phase, unnest(map_values(phases_ns)) AS time_ns, "
        "coalesce(outcome, '') AS outcome, pid FROM source",
    ),
    "samples": Table(
        "The time for which stack samples found a row of steps at one line",
        "samples",
        "name, number, site.file, site.line, site.function, thread, time_ns, phase, outcome, pid FROM source",
    ),
    "ops": Table(
        "A recorded step's calls of one op with the same inputs, module and line. host_ns is self time",
        "ops",
        f"name, number, {_or(_EMPTY, 'op shapes dtypes module')}, coalesce(source.site.shown, '') AS site, "
        f"{_or('0', 'calls host_ns device_ns flops bytes')}, {_or(_EMPTY, 'phase caller')}, "
        "coalesce(library_site.shown, '') AS library_site, coalesce(source.site.file, '') AS file, "
        "coalesce(outcome, '') AS outcome, pid FROM source",
    ),
    "profile": Table(
        "The self time of some steps at one place. A process's rows add up to its life",
        "profile",
        "pid, part, name, number, steps, outcome, phase, source.site.shown AS site, "
        "library_site.shown AS library_site, module, op, kernel, host_ns, device_ns, "
        "source.site.file AS file, source.site.line AS line, source.site.function AS function FROM source",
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
        "kind, title, advice, share, steps, ranks, trace_id, subject, site.shown AS site, "
        "interval_unix_ns FROM source",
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
        self._has_damaged_steps = False

    def load(self, connection: duckdb.DuckDBPyConnection, name: str, with_rows: bool) -> None:
        """The lines of steps are checked only once DuckDB has failed on some, because checking is slow."""
        if with_rows and TABLES[name].source == "steps" and not self._has_damaged_steps:
            try:
                self._create(connection, name, self._owners, is_checked=False)
                return
            except (duckdb.InvalidInputException, duckdb.DataError):
                self._has_damaged_steps = True
                shutil.rmtree(self._scratch / "steps")
        self._create(connection, name, self._owners if with_rows else [], is_checked=True)

    def _write(self, folder: Path, source: _Source, owners: list[_Owner], is_checked: bool) -> None:
        def write(index: int) -> None:
            run, process = owners[index]
            rows: Iterable[object]
            if is_checked:
                rows, texts = source.rows(run, process), list[bytes]()
            else:
                rows, texts = _stored(process).steps_as_json()
            with open(folder / str(index), "wb") as out:
                rows = iter(rows)
                while batch := list(itertools.islice(rows, _ROWS_A_WRITE)):
                    out.write(_ENCODER.encode_lines(batch))
                out.writelines(texts)

        folder.mkdir()
        (folder / "none").touch()
        # zlib and the disk do not need the GIL.
        with ThreadPoolExecutor(1 if is_checked else _THREADS) as threads:
            list(threads.map(write, range(len(owners))))

    def _create(
        self, connection: duckdb.DuckDBPyConnection, name: str, owners: list[_Owner], is_checked: bool
    ) -> None:
        table, source = TABLES[name], _SOURCES[TABLES[name].source]
        folder = self._scratch / (table.source if owners else "empty")
        if not folder.exists():
            self._write(folder, source, owners, is_checked)
        # A sum in a crafted file can exceed a column's range. With `ignore_errors`, that value is left out.
        connection.execute(
            f"""CREATE TABLE {name} AS WITH
            owners AS (SELECT unnest($owners::{_OWNER}[], recursive := true)),
            source AS (
              SELECT *{"" if "pid" in source.types else ", owner_pid AS pid"}
              FROM read_json($files, format = 'newline_delimited', filename = true, columns = {source.types},
                ignore_errors = {is_checked})
              JOIN owners USING (filename) {"" if is_checked else _FAIL_ON_A_LOST_KEY})
            SELECT run_id, {"attempt, rank, " if table.has_rank else ""}{table.columns}""",
            {
                "files": [str(folder / str(at)) for at in ("none", *range(len(owners)))],
                "owners": [
                    {
                        "filename": str(folder / str(at)),
                        "run_id": each.run_id,
                        "attempt": each.attempt,
                        "rank": each.rank,
                        "owner_pid": each.pid,
                        "has_device_time": _stored(each).has_device_time,
                    }
                    for at, (_, each) in enumerate(owners)
                ],
            },
        )
