import contextlib
import os
import sys
import time
from pathlib import Path

import click

from otelprof.analysis.summary import of_run as analysis
from otelprof.cli import supervise
from otelprof.cli.flags import option_flags
from otelprof.core import launches, log
from otelprof.core.errors import OptionError
from otelprof.core.options import OPTIONS, Options
from otelprof.ingest.stored import folders
from otelprof.runtime import launch
from otelprof.tables.run import NoRun
from otelprof.views import screen

_EXPORTER_SECONDS = 10


@click.command(context_settings={"allow_interspersed_args": False})
@option_flags()
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: str | None) -> None:
    """Run COMMAND profiled, then print the summary.

    Signals and the exit status are passed on. The summary goes to stderr.
    """
    try:
        options = Options.resolve(flags)
    except OptionError as error:
        raise click.UsageError(str(error)) from None
    variables = {option.variable: value for option in OPTIONS if (value := flags[option.name]) is not None}
    variables["OTELPROF"] = "1"
    variables["OTELPROF_DIR"] = str(options.dir)
    variables[launches.LAUNCH_VARIABLE] = launch_id = launches.id_of_process(os.getpid())
    started = time.time_ns()
    try:
        status = supervise.run(command, {**os.environ, **variables})
    except OSError as error:
        log.say(f"cannot run {command[0]!r}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    try:
        with log.contained("the summary"):
            _wait_for_exporters(launch_id)
            _summarise(options, launch_id, started)
    finally:
        supervise.exit_like(status)


def _wait_for_exporters(launch_id: str) -> None:
    """Those of a job that was killed are still writing."""
    marks = {"cmdline": launch.PROCESS_NAME, "environ": f"{launches.LAUNCH_VARIABLE}={launch_id}"}

    def is_ours(process: Path) -> bool:
        with contextlib.suppress(OSError):
            return all(
                os.fsencode(mark) in (process / file).read_bytes().split(b"\0")
                for file, mark in marks.items()
            )
        return False

    exporters, deadline = list(Path("/proc").glob("[0-9]*")), time.monotonic() + _EXPORTER_SECONDS
    while (exporters := list(filter(is_ours, exporters))) and time.monotonic() < deadline:
        time.sleep(0.02)


def _summarise(options: Options, launch_id: str, started_unix_ns: int) -> None:
    # The run has another name if the command is a launcher, or if its rank 0 is on another host.
    for run_id in (options.run_id or launches.run_id(launch_id), launches.scheduler_id(), None):
        with contextlib.suppress(NoRun):
            screen.show(analysis.analyse(folders.latest(options.dir, run_id, started_unix_ns)), stderr=True)
            return
    log.say(
        f"no summary: nothing was recorded in {options.dir}. The command must run a PyTorch model, "
        "in an environment that has otelprof installed"
    )
