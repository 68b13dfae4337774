"""The command that starts a job's exporter process, and where that listens."""

import hashlib
import multiprocessing
import os
import socket
import sys
from dataclasses import dataclass

import otelprof
from otelprof import _native
from otelprof.core import processes, signals
from otelprof.core.job import FINISH
from otelprof.core.settings import Settings

PROCESS_NAME = "otelprof-export"
# `python -c` would import from the working directory, so that entry is replaced before anything is imported.
_PROGRAM = (
    "import sys; sys.path[0] = sys.argv[2]; import otelprof; del sys.path[0]; import otelprof.daemon.__main__"
)
# Python's other variables change how it runs, or load the job's start-up code.
_PYTHON_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONIOENCODING",
    "PYTHONNOUSERSITE",
    "PYTHONPLATLIBDIR",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
    "PYTHONUTF8",
}


@dataclass(frozen=True)
class Command:
    arguments: list[bytes]
    environment: list[bytes]
    address: str
    shares_stdout: bool


def exporter_command(settings: Settings) -> Command | None:
    """`None` where the exporter must run on a thread of this process."""
    # In an embedded or frozen interpreter, `sys.executable` is the application itself.
    is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
    if settings.span_exporter is not None or not (
        is_python and os.access(sys.executable, os.X_OK) and _native.Channel.can_share()
    ):
        return None
    variables = {
        name: value
        for name, value in settings.environment.items()
        if name in _PYTHON_VARIABLES or not name.startswith("PYTHON")
    }
    arguments = [sys.executable, "-c", _PROGRAM, PROCESS_NAME, os.path.dirname(otelprof.__path__[0])]
    return Command(
        list(map(os.fsencode, arguments)),
        [os.fsencode(f"{name}={value}") for name, value in {**variables, "OTELPROF": "0"}.items()],
        _address(settings),
        shares_stdout=bool(settings.named_exporters),
    )


def _address(settings: Settings) -> str:
    """A process and its children work out the same one, unless they export to different places."""
    namespace = 0
    with signals.suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    # The key is random and inherited, so no other user can take the address first.
    family = (bytes(multiprocessing.current_process().authkey), processes.root_pid(), namespace, os.geteuid())
    variables = sorted(each for each in settings.environment.items() if each[0].startswith("OTEL_"))
    return "otelprof/" + hashlib.sha256(ascii((family, sys.executable, variables)).encode()).hexdigest()


def wait_for_children(settings: Settings, seconds: float) -> None:
    """Until the exporter has finished with the children that have ended.

    They do not wait for it themselves.
    """
    with signals.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(max(seconds, 0))
        connection.connect(f"\0{_address(settings)}")
        connection.send(FINISH, socket.MSG_NOSIGNAL)
        connection.recv(1)


def library_path() -> list[str]:
    """Where this process finds packages, without the job's own folder."""
    script = getattr(sys.modules["__main__"], "__file__", None) or "."
    own = {os.path.realpath(folder) for folder in (".", os.path.dirname(os.path.realpath(script)))}
    return [entry for entry in sys.path if isinstance(entry, str) and os.path.realpath(entry) not in own]
