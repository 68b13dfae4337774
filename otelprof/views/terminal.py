"""Lines and tables on a terminal of up to 100 columns. Whatever they hold stays text."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from otelprof.analysis.wording import duration as duration
from otelprof.core.log import printable

_WIDTH = 100
_Arguments = ParamSpec("_Arguments")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Terminal:
    def __init__(self, stderr: bool) -> None:
        console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
        self.width = console.width = min(console.width, _WIDTH) if console.is_terminal else _WIDTH
        self.bars = "_.-=+*#@" if console.options.ascii_only else "▁▂▃▄▅▆▇█"
        self._console = console

    def indented(self, text: str, by: int = 4, style: str = "dim") -> None:
        self._console.print(Padding(self._text(text, style), (0, 0, 0, by), expand=False))

    def height_of(
        self, show: Callable[_Arguments, None], *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> int:
        """The number of lines that the call would print."""
        with self._console.capture() as captured:
            show(*arguments, **keywords)
        return captured.get().count("\n")

    def clear(self) -> None:
        """Output that is not a terminal keeps what it has."""
        self._console.clear() if self._console.is_terminal else self._console.print()

    def _text(self, text: str, style: str = "") -> Text:
        encoding = self._console.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)

    def line(self, text: str, style: str = "") -> None:
        self._console.print(self._text(text, style))

    def heading(self, text: str) -> None:
        self._console.print()
        self.line(text, "bold")

    def table(self, columns: dict[str, bool], rows: Iterable[Sequence[str]]) -> None:
        """`columns` says of each heading whether its cells are figures. Empty columns are left out."""
        table = Table(box=None, pad_edge=False, header_style="dim")
        if not (rows := list(rows)):
            return
        filled = [any(cells) for cells in zip(*rows, strict=True)]
        for heading, figures in itertools.compress(columns.items(), filled):
            table.add_column(
                heading, justify="right" if figures else "left", no_wrap=figures, overflow="fold"
            )
        for row in rows:
            table.add_row(*map(self._text, itertools.compress(row, filled)))
        self._console.print(Padding(table, (0, 0, 0, 2), expand=False))
