import importlib.util
from pathlib import Path

import click

from otelprof.core import log
from otelprof.core.errors import ProbeError


@click.command()
def build() -> None:
    """Compile the probe now, for images that ship without a compiler."""
    try:
        click.echo(log.printable(str(build_and_load())))
    except ProbeError as error:
        raise click.ClickException(log.printable(str(error))) from None


def build_and_load() -> Path:
    if importlib.util.find_spec("torch") is None:
        raise ProbeError("torch is not installed in this environment. Install it first")
    from otelprof.runtime import probe

    probe.load()
    return probe.build()
