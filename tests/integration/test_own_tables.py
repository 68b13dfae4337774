"""The tables that an exporter keeps: as the job sees them, after a take-over, and behind a slow analysis."""

import json
import os
import signal
import threading
import time

import pytest
from support.jobs import eventually, exporters
from support.models import Training
from support.spans import findings_of, parse_line, processes_in, summary_in

import otelprof
from otelprof.analysis import detectors
from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import waste
from otelprof.daemon import packing
from otelprof.ingest.stored import folders

SUMMARISES = """
import json, otelprof

def save(name):
    with open("draft", "w") as file:
        json.dump(otelprof.summary(), file)
    os.rename("draft", name)

otelprof.start(level="deep")
model = torch.nn.Linear(4, 4)
optimizer = Descent(model.parameters())
for _ in range(40):
    with otelprof.step("fit"):
        with otelprof.phase("data"):
            time.sleep(0.03)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
save("recording.json")
list(until("stop"))
otelprof.stop()
save("stopped.json")
"""


def figures(summary):
    steps = [
        {key: each[key] for key in ("name", "count", "phase_ns_per_step", "ops", "modules", "timeline")}
        for each in summary["steps"]
        if each["name"] == "fit"
    ]
    return steps, [(each["kind"], each["subject"], each["title"]) for each in summary["findings"]]


@pytest.mark.parametrize("exporter", ["process", "thread"])
def test_the_jobs_own_summary_is_that_of_its_files(exporter, job):
    process = job.start("python", job.script(SUMMARISES), OTELPROF=None, OTELPROF_EXPORTER=exporter)
    eventually(lambda: (job.folder / "recording.json").exists() or process.poll() is not None, 120)
    own = json.loads((job.folder / "recording.json").read_text())
    eventually(lambda: sum(row.get("steps", 1) for row in job.processes[0]["overall"]) >= 40)
    assert figures(own) == figures(job.summary)
    job.touch("stop")
    job.finish(process)
    own = json.loads((job.folder / "stopped.json").read_text())
    assert figures(own) == figures(job.summary)
    (steps,), findings = figures(own)
    assert (steps["count"], bool(steps["ops"]), len(job.said) - job.stderr.count("was slow")) == (40, True, 1)
    assert "input_bound" in {kind for kind, _, _ in findings}


@pytest.mark.parametrize("exporter", ["process", "thread"])
def test_the_jobs_own_summary_needs_no_files(exporter, job):
    job.touch("stop")
    job.python(SUMMARISES, OTELPROF=None, OTELPROF_EXPORTER=exporter, OTELPROF_DIR=job.folder / "stop/out")
    assert "cannot write to" in job.stderr
    for name in ("recording.json", "stopped.json"):
        (steps,), findings = figures(json.loads((job.folder / name).read_text()))
        assert steps["count"] == 40
        assert min(steps["phase_ns_per_step"][phase] for phase in ("data", "forward", "backward")) > 0
        assert "aten::addmm" in {op["name"] for op in steps["ops"]}
        assert "input_bound" in {kind for kind, _, _ in findings}


def test_the_jobs_own_summary_says_what_did_not_fit(record, monkeypatch, capfd):
    monkeypatch.setattr(packing, "_MAX_CHARACTERS", 12_000)
    with record(level="deep"):
        Training().run(10)
    assert otelprof.summary()["steps"][0]["count"] == 10
    assert "this summary leaves out" in capfd.readouterr().err


STEPS_IN_TURNS = """
import otelprof
for turn in ("second", "third", "end"):
    for _ in range(700):
        with otelprof.step("fit"):
            torch.ones(1)
    list(until(turn))
"""


def kill_the_exporter(job):
    (first,) = exporters(job.folder)
    os.kill(first, signal.SIGKILL)
    eventually(lambda: set(exporters(job.folder)) - {first})


def written_rows(job):
    return sum(row.get("steps", 1) for each in job.processes for row in each["overall"])


def test_an_exporter_that_takes_over_keeps_each_earlier_step_once(job):
    process = job.start("python", job.script(STEPS_IN_TURNS))
    for steps, turn in ((700, "second"), (1400, "third")):
        eventually(lambda: list(job.out.glob("*/*.rows")) and written_rows(job) == steps)  # noqa: B023
        # Two later summaries show that the exporter has also noted that it appended these rows.
        for _ in range(2):
            earlier = job.processes
            eventually(lambda: job.processes != earlier)  # noqa: B023
        kill_the_exporter(job)
        job.touch(turn)
    job.touch("end")
    job.finish(process)
    (stored,) = folders.latest(job.out).processes
    assert sum(row.steps for row in stored.tables.ranges("fit").rows) == written_rows(job) == 2100
    assert [row.number for row in stored.tables.steps()] == list(range(2100))
    assert not [loss for loss in stored.dropped if loss[0] == "history_rows"]


def test_rows_that_die_with_an_exporter_are_counted(job):
    body = """
        import otelprof
        with otelprof.step("fit"):
            pass
        list(until("second"))
        for _ in range(99):
            with otelprof.step("fit"):
                pass
        otelprof.summary()
        open("taken", "w")
        list(until("end"))
        """
    process = job.start("python", job.script(body))
    eventually(lambda: list(job.out.glob("*/*.rows")))
    job.touch("second")
    eventually((job.folder / "taken").exists)
    kill_the_exporter(job)
    job.touch("end")
    (stored,) = job.finish(process).processes
    lost = sum(count for what, _, count in stored["dropped"] if what == "history_rows")
    assert written_rows(job) + lost == job.summary["steps"][0]["count"] == 100


@pytest.fixture
def slow_detector(monkeypatch):
    """Takes the place of all others. On the exporter's thread, it calls `wait` once it sees 5 steps."""

    def install(wait):
        def find(process):
            if sum(row.steps for row in process.overall) < 5:
                return []
            if threading.current_thread().name == "otelprof-files":
                wait()
            return [Candidate(kind="waste", title="Five steps.", advice="")]

        find.__module__ = waste.__name__
        monkeypatch.setattr(detectors, "OF_PROCESS", (find,))

    return install


def test_a_slow_last_analysis_runs_once_and_is_stored_and_sent(record, slow_detector):
    calls = []
    slow_detector(lambda: (calls.append(1), time.sleep(1)))
    with record(level="steps") as run:
        Training().run(5)
    assert [each["title"] for each in run.summary["cache"]["entries"]["waste"]] == ["Five steps."]
    lines = [line for file in run.folder.rglob("*.jsonl") for line in file.read_bytes().splitlines()]
    assert "Five steps." in {span["otelprof.finding.title"] for span in findings_of(map(parse_line, lines))}
    assert len(calls) == 1


def test_an_analysis_that_outlasts_the_job_leaves_whole_files_and_no_stale_findings(record, slow_detector):
    may_end = threading.Event()
    slow_detector(may_end.wait)
    try:
        with record(level="steps") as run:
            Training().run(5)
        (stored,) = processes_in(run.folder)
        assert stored["finished"]
        assert "Five steps." in {each["title"] for each in summary_in(run.folder)["findings"]}
        assert not [*run.folder.rglob("*.reserve"), *run.folder.glob("targets/*")]
    finally:
        may_end.set()


MANY_SMALL_OPS = """
class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(128, 16, bias=False) for _ in range(3))

    def forward(self, x):
        return (self.q(x) @ self.k(x).mT / 4).softmax(-1) @ self.v(x)

class Layer(torch.nn.ModuleList):
    def forward(self, x):
        return x + torch.cat([head(x) for head in self], -1) / 8

model = torch.nn.Sequential(*(Layer(Head() for _ in range(8)) for _ in range(24)))
train((torch.randn(16, 32, 128) for _ in range(20)), model)
"""


@pytest.mark.slow
def test_the_last_findings_of_a_large_recording_are_those_of_its_tables(job):
    job.python(MANY_SMALL_OPS)
    stored = job.summary
    assert stored["finished"]
    assert "fused_attention" in {each["subject"] for each in stored["findings"]}
    (file,) = job.out.glob("*/*.summary.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"cache": None}))
    assert stored["findings"] == job.summary["findings"]
