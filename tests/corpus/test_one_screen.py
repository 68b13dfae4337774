"""The short summary of each recorded run."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from otelprof.cli import main

RUNS = sorted(Path(__file__).with_name("runs").iterdir())
GLOSSARY_WORDS = re.compile(r"(usual|kept|sampled|deep|lean|overdue) steps?\b|baseline|incident|drain", re.I)


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_it_fits_one_screen_in_plain_words(folder):
    shown = CliRunner().invoke(main, ["summary", str(folder)], catch_exceptions=False).stdout
    assert len(shown.splitlines()) <= 40
    assert not GLOSSARY_WORDS.search(" ".join(shown.split())), shown
    # The table's shares are rounded, and small rows are left out.
    if shares := re.findall(r"^ +(\d+)% +[\d.]+ (?:us|ms|s)\b", shown, re.M):
        assert sum(map(int, shares)) == pytest.approx(100, abs=5), shown
