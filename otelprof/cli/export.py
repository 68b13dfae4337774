import io
import sys
from pathlib import Path

import click

from otelprof.cli import runs
from otelprof.core import log
from otelprof.core.settings import Settings
from otelprof.tables.run import Run
from otelprof.views import perfetto, table


@click.command()
@click.argument("paths", metavar="[RUN]...", nargs=-1)
@click.option("--format", "kind", type=click.Choice(["csv", "parquet", "perfetto", "otlp"]), required=True)
@click.option(
    "-o", "--output", type=Path, metavar="FILE", help="A folder for parquet. Default: standard output."
)
@click.option(
    "--wait",
    type=click.FloatRange(0, 1e6),
    default=60,
    metavar="SECONDS",
    help="How long to wait for a collector that is away or busy. Default: 60.",
)
def export(paths: tuple[str, ...], kind: str, output: Path | None, wait: float) -> None:
    """Write a run's steps as CSV, its tables as Parquet or its kept traces for Perfetto, or send those traces
    to a collector.

    RUN is a run's folder, a folder of runs (the latest is taken), or torch.profiler trace files. It may be a
    URL.
    """
    if kind == "otlp" and output:
        raise click.UsageError("--format otlp sends to OTEL_EXPORTER_OTLP_ENDPOINT, and writes no file")
    runs.refuse_to_overwrite(output, paths)
    if kind == "parquet":
        _write_parquet(paths, output)
        return
    with runs.opened(paths, max_spans={"csv": None, "perfetto": 0, "otlp": 2000}[kind]) as run:
        if kind != "csv" and not run.trace_files():
            raise runs.Unusable(
                "the run has no traces in its folder. They went to a collector, or none was kept"
            )
        if kind == "otlp":
            sys.exit(0 if _send(run, wait) else 1)
        with click.open_file(output or "-", "wb") as out:
            if kind == "perfetto":
                perfetto.write(run, out)
            else:
                # Excel takes a file for UTF-8 only if it begins with a byte order mark.
                text = io.TextIOWrapper(out, "utf-8-sig" if output else "utf-8", newline="")
                table.write(run, text)
                text.detach()


def _write_parquet(paths: tuple[str, ...], folder: Path | None) -> None:
    import duckdb

    from otelprof.reading.query import LoadedRun

    if folder is None:
        raise click.UsageError("--format parquet writes a file for each table, so give -o a folder")
    with runs.explained():
        try:
            LoadedRun(paths).write_parquet(folder)
        except duckdb.Error as error:
            raise OSError(error) from None


def _send(run: Run, wait: float) -> bool:
    from otelprof.export.otlp.forwarding import forward

    settings = Settings.from_environment()
    if (endpoint := settings.otlp_traces) is None:
        remedy = "set OTEL_EXPORTER_OTLP_ENDPOINT to the collector, as in http://localhost:4318"
        raise runs.Unusable("; ".join([*(ignored.problem for ignored in settings.ignored), remedy]))
    for ignored in settings.ignored:
        log.say(str(ignored))
    accepted, is_complete = forward(run.trace_files(), endpoint, wait)
    rest = "" if is_complete else ", but not all. The run's files are unchanged"
    log.say(f"{endpoint.shown} has accepted {accepted:,} spans{rest}")
    return is_complete
