"""Reads variables that may be meant for the application's SDK, so that no value is an error."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")
_SHOWN_CHARACTERS = 100
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
# Sockets and locks refuse a timeout that is too long.
_LONGEST_SECONDS = 10**6


@dataclass(frozen=True)
class Format(Generic[_Value]):
    # As it follows "is not", such as "a whole number".
    described: str
    # Raises `ValueError` for a text that has no meaning.
    parse: Callable[[str], _Value]


@dataclass(frozen=True)
class Ignored:
    """A value that otelprof cannot use, and what it does in its place."""

    problem: str
    instead: str

    def __str__(self) -> str:
        return f"{self.problem}, so {self.instead}"


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def refusal(variable: str, value: str, described: str) -> str:
    return f"{variable}={value[:_SHOWN_CHARACTERS]!r} is not {described}"


class Reader:
    def __init__(self) -> None:
        # One variable can serve several signals, and still gets only one warning.
        self._instead_by_problem: dict[str, list[str]] = {}

    @property
    def ignored(self) -> tuple[Ignored, ...]:
        return tuple(
            Ignored(problem, " and ".join(dict.fromkeys(instead)))
            for problem, instead in self._instead_by_problem.items()
        )

    def ignore(self, problem: str, instead: str) -> None:
        self._instead_by_problem.setdefault(problem, []).append(instead)

    def read(
        self, variables: Sequence[str], format: Format[_Value], default: _Default, instead: str
    ) -> _Value | _Default:
        """The first usable value wins. `instead` says in words what the default does."""
        value: _Value | _Default = default
        problems = []
        for variable in filter(text, variables):
            try:
                value, instead = format.parse(text(variable)), f"{variable} is used"
                break
            except ValueError:
                problems.append(refusal(variable, text(variable), format.described))
        for problem in problems:
            self.ignore(problem, instead)
        return value


def choice(*choices: str) -> Format[str]:
    def parse(given: str) -> str:
        if given.lower() not in choices:
            raise ValueError
        return given.lower()

    return Format(f"{', '.join(choices[:-1])} or {choices[-1]}", parse)


def _number(given: str, most: float = math.inf) -> float:
    if not (math.isfinite(number := float(given)) and 0 <= number <= most):
        raise ValueError
    return number


def _whole_number(given: str, most: float = math.inf) -> int:
    if not (number := _number(given, most)).is_integer():
        raise ValueError
    return min(int(number), 2**63)


def _seconds(given: str, seconds_of_bare_number: Callable[[float], float]) -> float:
    if with_unit := re.fullmatch(rf"(.*?)({'|'.join(_UNIT_SECONDS)})", given.lower()):
        seconds = _number(with_unit[1]) * _UNIT_SECONDS[with_unit[2]]
    else:
        seconds = seconds_of_bare_number(_number(given))
    return min(seconds, _LONGEST_SECONDS)


def _timeout(given: str) -> float:
    """The specification says milliseconds, and 0 for no limit. The Python SDK reads seconds."""
    return _seconds(given, lambda number: number if number < 1000 else number / 1000) or 3600


def _interval(given: str) -> float:
    if (seconds := _seconds(given, lambda milliseconds: milliseconds / 1000)) < 0.001:
        raise ValueError
    return seconds


BOOLEAN = choice("true", "false")
COUNT = Format("a whole number of 0 or more", _whole_number)
PORT = Format("a port from 0 to 65535", lambda given: _whole_number(given, 65535))
SHARE = Format("a number from 0 to 1", lambda given: _number(given, 1))
TIMEOUT = Format("a time such as 2.5 or 10s", _timeout)
INTERVAL = Format("a time of 1 ms or more, such as 60000 or 60s", _interval)
