"""Each option is defined once, and is a variable, a keyword and a flag."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otelprof import _native
from otelprof.core import urls
from otelprof.core.errors import OptionError


@dataclass(frozen=True)
class Option:
    name: str
    default: str
    help: str
    allowed: str
    parse: Callable[[str], object]
    may_hold_secret: bool = False

    @property
    def variable(self) -> str:
        return f"OTELPROF_{self.name.upper()}"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def read(self, value: object, given_as: str) -> object:
        try:
            if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
                raise ValueError
            return self.parse(str(value))
        except ValueError:
            shown = urls.shown(str(value)) if self.may_hold_secret else value
            raise OptionError.of(given_as, shown, self.allowed) from None


def _choice(name: str, help: str, *choices: str) -> Option:
    def parse(text: str) -> str:
        return choices[choices.index(text.strip().lower())]

    return Option(name, choices[0], help, f"{', '.join(choices[:-1])} or {choices[-1]}", parse)


def _within(value: float, above: float, at_most: float) -> float:
    if not (math.isfinite(value) and above < value <= at_most):
        raise ValueError
    return value


def _share(text: str) -> float:
    text = text.strip()
    return _within(float(text[:-1]) / 100 if text.endswith("%") else float(text), 0, 1)


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(.*?)(ms|s|m|min|h|)", text.strip())
    if match is None:
        raise ValueError
    unit = {"ms": 0.001, "m": 60, "min": 60, "h": 3600}.get(match[2], 1)
    return _within(float(match[1]) * unit, 0, 1e9)


def _folder(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError
    # Absolute, because jobs change their working directory.
    return Path(os.path.abspath(os.path.expanduser(text)))


def _url(text: str) -> str:
    if text and not urls.is_url(text.strip()):
        raise ValueError
    return text.strip()


def _pattern(text: str) -> str:
    try:
        _native.check_step_range(text)
    except (RuntimeError, TypeError):
        raise ValueError from None
    return text


OPTIONS = (
    _choice("level", "How much of each step is recorded.", "auto", "steps", "ops", "deep"),
    Option(
        "budget",
        "1%",
        "Share of step time that level auto may spend.",
        "a share above 0 and up to 100%, such as 2% or 0.02",
        _share,
    ),
    _choice("keep", "Which steps become traces.", "auto", "all"),
    Option(
        "max_spans",
        "2000",
        "Spans a trace; the least costly are folded into their parents. 0: no limit.",
        "a whole number, or 0 for no limit",
        lambda text: int(_within(int(text), -1, 2**53)),
    ),
    Option(
        "slow_factor",
        "2",
        "A step is slow at this many times the recent median.",
        "a number above 1",
        lambda text: _within(float(text), 1, math.inf),
    ),
    Option(
        "stall_after",
        "60s",
        "Time with no activity after which an open step is exported as stalled.",
        "a time above 0, such as 500ms, 60s, 5m or 1h",
        _seconds,
    ),
    _choice(
        "gpu",
        "events: kernels only on request. auto: in each step that records ops.",
        "events",
        "auto",
        "off",
    ),
    Option(
        "step_range",
        "",
        "Each user range that it matches is a step.",
        "a regular expression in ECMAScript's syntax",
        _pattern,
    ),
    Option(
        "peak_flops",
        "",
        "A device's peak FLOP/s, for utilisation. It is known for common GPUs.",
        "a number above 0, such as 989e12",
        lambda text: _within(float(text), 0, math.inf) if text else 0.0,
    ),
    Option(
        "peak_bandwidth",
        "",
        "A device's memory bandwidth in bytes a second. It is known for common GPUs.",
        "a number above 0, such as 3.35e12",
        lambda text: _within(float(text), 0, math.inf) if text else 0.0,
    ),
    _choice(
        "exporter", "Where the exporter runs. CRIU can save a job only with thread.", "process", "thread"
    ),
    Option("dir", "otelprof-out", "Folder for local output.", "the path of a folder", _folder),
    Option(
        "upload",
        "",
        "Where the run's files are copied as they grow.",
        "a URL such as s3://bucket/runs",
        _url,
        may_hold_secret=True,
    ),
    Option("run_id", "", "Ties the ranks of a run together.", "any text", str),
)


@dataclass(frozen=True)
class Options:
    level: str
    budget: float
    keep: str
    max_spans: int
    slow_factor: float
    stall_after: float
    gpu: str
    step_range: str
    peak_flops: float
    peak_bandwidth: float
    exporter: str
    dir: Path
    upload: str
    run_id: str

    @classmethod
    def resolve(cls, keywords: Mapping[str, object]) -> "Options":
        """Keywords win over variables, and variables over defaults. `None` and "" count as unset."""
        names = [option.name for option in OPTIONS]
        for name in sorted(keywords.keys() - set(names)):
            raise OptionError(f"{name}={keywords[name]!r} is not an option: there are {', '.join(names)}")
        values: dict[str, Any] = {}
        for option in OPTIONS:
            if keywords.get(option.name) is not None:
                values[option.name] = option.read(keywords[option.name], option.name)
            else:
                values[option.name] = option.read(
                    os.environ.get(option.variable) or option.default, option.variable
                )
        return cls(**values)
