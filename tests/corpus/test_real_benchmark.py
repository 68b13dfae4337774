"""The labels of `benchmarks/real`, on made-up findings and gains. No program is started."""

import importlib
import re

import pytest
from support.jobs import ROOT


@pytest.fixture
def real(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    importlib.import_module("benchmarks.real.score")
    return importlib.import_module("benchmarks.real")


def finding(kind, subject, **fields):
    texts = {"title": "", "advice": "", "site": None, "blamed": None}
    return {"kind": kind, "subject": subject, "share": 0.4, "share_is_bound": True} | texts | fields


PADDING = finding("waste", "padding", advice="Group by length.")
DROPOUT = finding("slow_op", "aten::bernoulli_", title="Steps spend 51 ms in bernoulli_.")
LOADER = finding("input_bound", "data", advice="Pass it num_workers=1.")


@pytest.mark.parametrize(
    ("found", "gains", "label", "made_it_slower"),
    [
        (PADDING, {"group_by_length": 0.3}, "useful", False),
        (PADDING, {"group_by_length": 0.01, "dropout_by_rand": 0.5}, "useless", False),
        (PADDING | {"share_is_bound": False}, {"group_by_length": 0.05}, "false", False),
        (PADDING, {"group_by_length": -0.1}, "false", True),
        (DROPOUT, {"dropout_by_rand": 0.3}, "useful", False),
        (DROPOUT, {"dropout_by_rand": -0.1}, "useless", False),
        (LOADER, {"workers": -0.2}, "false", True),
        (LOADER, {"group_by_length": 0.3}, "unlabelled", False),
        (finding("waste", "a_new_remedy"), {"group_by_length": 0.3}, "unlabelled", False),
        (finding("host", "core"), {}, "machine", False),
    ],
)
def test_a_finding_is_labelled_by_its_own_edits(real, found, gains, label, made_it_slower):
    program = real.program.Program("driver", (), (real.edits.GROUP_BY_LENGTH, real.edits.DROPOUT_BY_RAND))
    judgement = real.judge.judge(found, program, gains)
    assert (judgement.label, judgement.made_it_slower) == (label, made_it_slower)


def test_a_large_gain_is_named_only_by_a_finding_that_leads_to_it(real):
    program = real.program.Program("driver", (), (real.edits.GROUP_BY_LENGTH, real.edits.DROPOUT_BY_RAND))

    def is_named(found, dropout_gain):
        gains = {"group_by_length": 0.1, "dropout_by_rand": dropout_gain}
        return real.judge.names_a_large_gain({"findings": [found]}, program, gains)

    assert (is_named(DROPOUT, 0.5), is_named(PADDING, 0.5), is_named(DROPOUT, 0.1)) == (True, False, None)


def test_each_driver_makes_the_edits_that_are_declared_for_it(real):
    """An edit that its driver did not know would be measured as one that gains nothing."""
    general = {edit.name for edit in real.edits.GENERAL}
    for set_name in real.score.SETS:
        for module, program in real.score.programs_of(set_name).values():
            made = set(re.findall(r'edit\("(\w+)"\)', real.program.source_of(module)))
            declared = {edit.name for edit in (*program.edits, *program.on_advice)}
            assert made - general == declared - general, module
