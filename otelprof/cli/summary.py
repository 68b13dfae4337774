import contextlib
import gc
import json
import time
from pathlib import Path
from typing import Literal

import click
import msgspec

from otelprof.analysis.summary import of_run as analysis
from otelprof.analysis.summary import one_step, schema
from otelprof.cli import runs
from otelprof.core import log
from otelprof.core.errors import OptionError
from otelprof.ingest.stored import folders
from otelprof.reading import opening
from otelprof.tables.run import NoRun
from otelprof.views import one_step as step_view
from otelprof.views import screen
from otelprof.views.terminal import Terminal

_WATCH_SECONDS = 1
_REMOTE_WATCH_SECONDS = 5
_LISTED_RUNS = 8
_Form = Literal["screen", "all", "json"]


@click.command()
@click.argument("paths", metavar="[RUN]...", nargs=-1)
@click.option("--all", "in_full", is_flag=True, help="Print every table, and not only one screen.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--step", type=click.IntRange(min=0), metavar="N", help="Tell of this one step, on each rank.")
@click.option("--watch", is_flag=True, help="Redraw until the job has ended.")
def summary(paths: tuple[str, ...], in_full: bool, as_json: bool, step: int | None, watch: bool) -> None:
    """Summarise a run, which may still be running.

    RUN is a run's folder, a folder of runs (the latest is taken), or torch.profiler trace files. It may be a
    URL.
    """
    if watch and step is not None:
        raise click.UsageError("--watch follows a whole run, so it cannot be given with --step")
    try:
        with runs.impossible_values(), opening.Source(paths) as source:
            _summarise(source, "json" if as_json else "all" if in_full else "screen", step, watch)
    except OptionError as error:
        raise click.UsageError(log.printable(str(error))) from None
    except NoRun as error:
        raise click.ClickException(log.printable(str(error))) from None


def _summarise(source: opening.Source, form: _Form, step: int | None, watch: bool) -> None:
    if not watch:
        source.refresh()
    if source.paths and opening.are_trace_files(source.paths):
        if watch or step is not None:
            raise click.UsageError("--step and --watch need a run's folder. `otelprof import` makes one")
        with opening.as_folder(source.paths) as folder:
            _print(analysis.analyse(folders.latest(folder)), form)
    elif step is not None:
        found = one_step.on_each_rank(folders.latest(source.folder, fetch=source.fetch), step)
        _print_json(found) if form == "json" else step_view.show(step, found)
    elif watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(source, form)
    else:
        _show(source, form)
        _list_other_runs(source.folder)


def _list_other_runs(folder: Path) -> None:
    if other_runs := [files[0].parent for files in folders.summary_files(folder)[1:] if files[0].exists()]:
        others = [run.name for run in other_runs]
        more = f" and {len(others) - _LISTED_RUNS:,} more" if len(others) > _LISTED_RUNS else ""
        log.say(
            f"this is the run that wrote last. {other_runs[0].parent} also holds "
            f"{', '.join(others[:_LISTED_RUNS])}{more}. Give one's folder to see it"
        )


def _print_json(found: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(found), indent=2))


def _print(found: schema.Summary, form: _Form) -> None:
    if form == "json":
        _print_json(schema.as_json(found))
    else:
        screen.show(found, in_full=form == "all")


def _show(source: opening.Source, form: _Form, redraws: bool = False) -> bool:
    """Says whether every process has ended."""
    # Thousands of ranks make millions of objects, none of which is garbage.
    gc.disable()
    try:
        run = folders.latest(source.folder, fetch=source.fetch)
        found = analysis.analyse(run)
    finally:
        gc.enable()
    if redraws and form != "json":
        Terminal(stderr=False).clear()
    _print(found, form)
    return all(
        each.finished or any(incident.kind == "died" for incident in each.incidents) for each in run.processes
    )


def _watch(source: opening.Source, form: _Form) -> None:
    shown: object = None
    while True:
        try:
            source.refresh()
            written = {file: file.stat().st_mtime_ns for file in folders.summary_files(source.folder)[0]}
            if written != shown and _show(source, form, redraws=True):
                return
            shown = written
        except (NoRun, FileNotFoundError) as error:
            why = f": {error}" if source.is_remote else f" to write to {source.folder}"
            log.say_once("watch", f"waiting for a job{why}")
        time.sleep(_REMOTE_WATCH_SECONDS if source.is_remote else _WATCH_SECONDS)
