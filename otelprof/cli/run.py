import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import NoReturn

import click

from otelprof import identity, log
from otelprof.cli.flags import option_flags
from otelprof.errors import OptionError
from otelprof.options import OPTIONS, Options
from otelprof.summary import analysis, runs, screen

_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80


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
    variables[identity.LAUNCH_VARIABLE] = launch = identity.id_of_process(os.getpid())
    started = time.time_ns()
    status = _run(command, {**os.environ, **variables})
    with log.contained("the summary"):
        _summarise(options, launch, started)
    _exit_like(status)


def _run(command: tuple[str, ...], environment: dict[str, str]) -> int:
    awaited = _PASSED_ON | {signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        job = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before),
        )
    except OSError as error:
        log.say(f"cannot run {command[0]!r}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    while job.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # The terminal sends Ctrl-C to the job as well, which must not get it twice.
        if received.si_signo != signal.SIGCHLD and received.si_code != _SENT_BY_KERNEL:
            job.send_signal(received.si_signo)
    return job.returncode


def _summarise(options: Options, launch: str, started_unix_ns: int) -> None:
    # The run has another name if torchrun gave it one, or if its rank 0 is on another host.
    for run_id in (identity.given_run_id(options.run_id) or launch, None):
        with contextlib.suppress(runs.NoRun):
            processes = runs.latest(options.dir, run_id, started_unix_ns)
            screen.show(analysis.analyse(processes), stderr=True)
            return
    log.say(
        f"no summary: nothing was recorded in {options.dir}. The command must run a PyTorch model, "
        "in an environment that has otelprof installed"
    )


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
