import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from otelprof import _native
from otelprof.analysis.summary import of_run as analysis
from otelprof.cli.flags import option_flags
from otelprof.core import launches, log
from otelprof.core.errors import OptionError
from otelprof.core.options import Options
from otelprof.core.settings import Settings
from otelprof.ingest import files, processes
from otelprof.tables.run import Run
from otelprof.views import screen

if TYPE_CHECKING:
    from otelprof.daemon.importer import Importer

_YEAR_2001_NS = 10**18


@click.command("import")
@option_flags("max_spans", "slow_factor", "step_range", "dir", "run_id")
@click.option(
    "--shift-to-now", is_flag=True, help="Move the traces to end now, for backends that refuse old spans."
)
@click.option(
    "--wait",
    type=click.FloatRange(0, 1e6),
    default=60,
    metavar="SECONDS",
    help="How long to wait for a collector that is away or busy. Default: 60.",
)
@click.argument("paths", metavar="FILE_OR_DIR...", nargs=-1, required=True, type=Path)
def import_(paths: tuple[Path, ...], shift_to_now: bool, wait: float, **flags: str | None) -> None:
    """Convert torch.profiler trace files and export them, then print the summary.

    Files may be gzipped. Folders are searched for *.json and *.gz.
    """
    from rich.console import Console
    from rich.progress import Progress

    from otelprof.daemon.importer import DestinationGone

    importer = _importer(flags, paths[0], wait)
    found, empty = files.find(paths)
    for folder in empty:
        log.say(f"{folder} holds no *.json or *.gz file")
    complete = not empty
    console = Console(stderr=True)
    above_bar = log.shown_by(functools.partial(console.out, highlight=False))
    with (
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
        above_bar if console.is_terminal else contextlib.nullcontext(),
    ):
        task = bar.add_task("Importing", total=len(found))

        def show(done: int, share: float) -> None:
            bar.update(task, completed=done + share)

        for done, path in enumerate(found):
            try:
                complete &= _import(importer, path, shift_to_now, functools.partial(show, done))
            except DestinationGone:
                log.say(f"gave up on the destination at {path}, file {done + 1} of {len(found)}")
                complete = False
                break
    if importer.processes:
        summary = analysis.analyse(Run(importer.processes))
        screen.show(summary)
        complete &= not any(loss.startswith(("spans", "trace_files", "metric")) for loss in summary.dropped)
    sys.exit(0 if complete else 1)


def _importer(flags: dict[str, str | None], first: Path, wait: float) -> "Importer":
    from otelprof.daemon.importer import Importer

    try:
        options, settings = Options.resolve(flags), Settings.from_environment()
    except OptionError as error:
        raise click.UsageError(log.printable(str(error))) from None
    if settings.disabled:
        raise click.ClickException("OTEL_SDK_DISABLED is true, so nothing can be exported")
    service = processes.service_named_after(first)
    return Importer(options, settings, options.run_id or launches.id_of_process(os.getpid()), service, wait)


def _import(importer: "Importer", path: Path, shift: bool, progress: Callable[[float], None]) -> bool:
    try:
        profile = files.read(path, lambda share: progress(0.7 * share))
    except _native.Unreadable as error:
        log.say(f"{path} is not imported: {error}")
        return False
    files.warn_of_damage(path, profile)
    if shift:
        importer.shift_to_now(profile)
    elif profile.end_unix_ns < _YEAR_2001_NS:
        log.say(
            f"{path} has lost its base time, or never had one, so its dates are wrong. Try --shift-to-now"
        )
    importer.export(profile, lambda share: progress(0.7 + 0.3 * share))
    return True
