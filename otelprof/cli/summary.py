import json
from pathlib import Path

import click

from otelprof import log
from otelprof.summary import analysis, runs, screen


@click.command()
@click.argument("folder", metavar="[DIR]", type=Path, envvar="OTELPROF_DIR", default="otelprof-out")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def summary(folder: Path, as_json: bool) -> None:
    """Summarise the latest run in DIR, or the run that DIR is. It may still be running."""
    try:
        found = analysis.analyse(runs.latest(folder))
    except runs.NoRun as error:
        raise click.ClickException(log.printable(str(error))) from None
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        screen.show(found)
