"""The manual's tables say what the code does."""

import re

from support.jobs import ROOT

from otelprof.cli import main
from otelprof.core.options import OPTIONS
from otelprof.export import metrics


def rows(page):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    return [
        [cell.strip() for cell in line.strip("|").split(" | ")] for line in lines if line.startswith("| ")
    ]


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def source(*patterns):
    return "".join(
        file.read_text()
        for pattern in patterns
        for file in ROOT.glob(pattern)
        if "tests" not in file.parts[-2:]
    )


def test_options_and_commands():
    table = rows("configuration.md")
    options = {
        quoted(row[0])[0]: "".join(quoted(row[1])) for row in table if re.fullmatch(r"`OTELPROF_\w+`", row[0])
    }
    assert options == {option.variable: option.default for option in OPTIONS}
    assert {row[0].strip("`").split()[1] for row in table if row[0].startswith("`otelprof ")} == set(
        main.commands
    )


def test_metrics_and_their_labels():
    listed = {
        quoted(row[0])[0]: tuple(quoted(row[1]))
        for row in rows("metrics.md")
        if row[0].startswith("`otelprof_")
    }
    assert listed == {each.name: ("step_name",) for each in metrics.HISTOGRAMS} | {
        each.name: each.labels for each in metrics.METRICS
    }


def test_losses():
    listed = {
        (what, why)
        for row in rows("metrics.md")
        if len(row) == 3
        for what in quoted(row[0])
        for why in quoted(row[1])
    }
    counted = re.findall(
        r'(?:add_dropped|losses_?(?:\(\))?\.add)\(\s*"(\w+)",\s*"(\w+)"',
        source("native/**/*.cpp", "otelprof/**/*.py"),
    )
    assert len(counted) > 15
    assert set(counted) - {("metric_points", "rejected")} <= listed


def test_attributes():
    listed = set()
    for name in quoted((ROOT / "docs/spans.md").read_text() + (ROOT / "docs/profiles.md").read_text()):
        if re.fullmatch(r"(otelprof|pytorch|code|thread|error)(\.\w+)+", name):
            listed.add(name)
            prefix = name.rpartition(".")[0]
        elif re.fullmatch(r"\.\w+", name):
            listed.add(prefix + name)
    written = source(
        "native/trace/fields.cpp",
        "native/sources/kineto/metadata.cpp",
        "otelprof/export/otlp/envelope.py",
        "otelprof/daemon/findings.py",
    )
    assert listed - {"otelprof.start", "otelprof.step", "otelprof.work.UNIT"} | {"otelprof.work."} == set(
        re.findall(r'"((?:otelprof|pytorch|code|thread|error)\.[\w.]+)"', written)
    )


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ], (page.name, anchor)
