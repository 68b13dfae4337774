import gc
import json
from pathlib import Path

import click
import msgspec

from otelprof.core import log
from otelprof.findings import analysis
from otelprof.model import stored
from otelprof.views import screen


@click.command()
@click.argument("folder", metavar="[DIR]", type=Path, envvar="OTELPROF_DIR", default="otelprof-out")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def summary(folder: Path, as_json: bool) -> None:
    """Summarise the latest run in DIR, or the run that DIR is. It may still be running."""
    # Thousands of ranks make millions of objects, none of which is garbage.
    gc.disable()
    try:
        found = analysis.analyse(stored.latest(folder))
    except stored.NoRun as error:
        raise click.ClickException(log.printable(str(error))) from None
    finally:
        gc.enable()
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found), indent=2))
    else:
        screen.show(found)
