from pathlib import Path

import pytest
from click.testing import CliRunner

import otelprof
from otelprof.cli import main
from otelprof.core.options import Options

WRONG = [
    ("level", "fast", "auto, steps, ops or deep"),
    ("budget", "5", "up to 100%"),
    ("budget", "0%", "above 0"),
    ("budget", "nan", "such as 2%"),
    ("keep", "some", "auto or all"),
    ("max_spans", "-1", "0 for no limit"),
    ("max_spans", "1.5", "whole number"),
    ("slow_factor", "1", "above 1"),
    ("slow_factor", "inf", "above 1"),
    ("stall_after", "soon", "60s"),
    ("gpu", "on", "auto or off"),
]


@pytest.mark.parametrize(("name", "value", "allowed"), WRONG)
def test_a_wrong_value_is_refused_with_its_name_and_what_is_allowed(name, value, allowed, monkeypatch):
    with pytest.raises(otelprof.OptionError, match=f"^{name}='{value}' .*{allowed}"):
        otelprof.start(**{name: value})
    flag = "--" + name.replace("_", "-")
    result = CliRunner().invoke(main, ["run", flag, value, "--", "true"])
    assert result.exit_code == 2
    assert f"{flag}='{value}'" in result.output
    assert allowed in result.output
    monkeypatch.setenv(f"OTELPROF_{name.upper()}", value)
    with pytest.raises(otelprof.OptionError, match=f"^OTELPROF_{name.upper()}='{value}'"):
        otelprof.start()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levle": "ops"}, "levle='ops' is not an option: there are level, budget"),
        ({"max_spans": True}, "max_spans=True"),
        ({"dir": ["a"]}, "path of a folder"),
        ({"span_exporter": "otlp"}, "span_exporter='otlp' .* SpanExporter"),
    ],
)
def test_wrong_keywords_are_refused(options, message):
    with pytest.raises(otelprof.OptionError, match=message):
        otelprof.start(**options)


def test_keywords_win_over_variables_and_variables_over_defaults(monkeypatch):
    monkeypatch.setenv("OTELPROF_LEVEL", " Deep ")
    monkeypatch.setenv("OTELPROF_MAX_SPANS", "7")
    monkeypatch.setenv("OTELPROF_KEEP", "")
    options = Options.resolve({"max_spans": 0, "dir": Path("here")})
    assert (options.level, options.max_spans, options.keep) == ("deep", 0, "auto")
    assert (options.budget, options.stall_after, options.dir) == (0.01, 60, Path.cwd() / "here")


@pytest.mark.parametrize(
    ("name", "value", "meaning"),
    [
        ("budget", "2.5 %", 0.025),
        ("budget", 0.02, 0.02),
        ("stall_after", "500ms", 0.5),
        ("stall_after", "5m", 300),
        ("stall_after", "1.5h", 5400),
        ("stall_after", 2, 2),
    ],
)
def test_units(name, value, meaning):
    assert getattr(Options.resolve({name: value}), name) == meaning
