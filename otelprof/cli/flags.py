"""otelprof's options as flags."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from otelprof.core.errors import OptionError
from otelprof.core.options import OPTIONS, Option

_Command = TypeVar("_Command", bound=Callable[..., Any])


def option_flags(*names: str) -> Callable[[_Command], _Command]:
    """Adds the named options, or all. The command gets each as checked text, or `None`."""

    def decorate(command: _Command) -> _Command:
        for option in reversed(OPTIONS):
            if not names or option.name in names:
                default = f" Default: {option.default}." if option.default else ""
                help = f"{option.help} Takes {option.allowed}.{default}"
                command = click.option(option.flag, metavar="VALUE", help=help, callback=_checker(option))(
                    command
                )
        return command

    return decorate


def _checker(option: Option) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def check(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        try:
            if value is not None:
                option.read(value, option.flag)
        except OptionError as error:
            raise click.UsageError(str(error)) from None
        return value

    return check
