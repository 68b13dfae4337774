"""What is declared about a program: its edits, and the labels that measurement cannot settle."""

import ast
import importlib.util
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """A small change to a program. `advice` and `place` are regular expressions."""

    name: str
    # The subjects of the findings whose advice this edit follows.
    subjects: tuple[str, ...] = ()
    # Words of advice that this edit follows, for findings whose subject no edit has.
    advice: str = ""
    # How a finding would name the op, function or line that this edit speeds up.
    place: str = ""
    # Whether the edit moves work to another core, so that only the wall clock can time it.
    needs_core: bool = False


@dataclass(frozen=True)
class Label:
    """A model-labelled judgement of the findings whose `kind/subject: title` matches `pattern`."""

    pattern: str
    label: str
    reason: str


@dataclass(frozen=True)
class Program:
    # The driver's module, in the package that declares the program.
    driver: str
    # The modules without which the program is skipped.
    needs: tuple[str, ...]
    # What an engineer would try. These are measured whatever otelprof says.
    edits: tuple[Edit, ...]
    # Edits of the driver that are measured only if a finding leads to them.
    on_advice: tuple[Edit, ...] = ()
    labels: tuple[Label, ...] = ()

    def missing_modules(self):
        return [module for module in self.needs if not importlib.util.find_spec(module)]


def source_of(module):
    return Path(importlib.util.find_spec(module).origin).read_text()


def about(module):
    """A driver's docstring. Importing the driver would run it."""
    return ast.get_docstring(ast.parse(source_of(module)))
