"""What the peak of memory is made of, why a job ran out, and CUDA snapshots."""

import json
import os
import pickle
import re
import textwrap

import pytest
from click.testing import CliRunner
from support import doubles
from support.jobs import ROOT

from otelprof.cli import main
from otelprof.ingest import pickles

EVIDENCE = ROOT.parent / "shared/evidence"
MIB = 2**20
MODELS = ["transformer", "convolutional", "lora_with_checkpointing"]


def simulate(job, body, status=0, **variables):
    # torch aborts if autograd's thread still waits for the GIL as Python exits, also without otelprof.
    start = "import atexit, time, gpu, otelprof\nfrom loops import sized\natexit.register(time.sleep, 0.2)\n"
    return job.python(start + textwrap.dedent(body), status, **doubles.variables(), **variables)


def by_category(peak):
    assert sum(each["bytes"] for each in peak["holders"]) == peak["bytes"]
    categories = {each["category"] for each in peak["holders"]}
    return {
        name: sum(each["bytes"] for each in peak["holders"] if each["category"] == name)
        for name in categories
    }


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.long
def test_on_a_device_the_peak_is_torchs_and_the_largest_batch_is_the_one_found_by_search(model, job):
    simulate(
        job,
        f"""
        step = sized.trainer(sized.{model}, "cuda")
        for _ in range(6):
            step(24)
        peak = torch.cuda.max_memory_allocated()
        otelprof.stop()
        print(peak, sized.largest_batch(step), sum(each.nbytes for each in step.model.parameters()))
        # After a failed backward pass, torch sometimes aborts as Python exits, also without otelprof.
        sys.stdout.flush()
        os._exit(0)
        """,
    )
    counted, searched, parameters = map(int, job.stdout.split())
    peak = next(each for each in job.summary["peaks"] if each["device"] == "cuda:0")
    assert peak["bytes"] == counted
    assert max(sum(point[1]) for point in peak["curve"]) == pytest.approx(counted, rel=0.02)
    assert by_category(peak)["parameters"] == parameters
    of_backward = [each for each in peak["holders"] if "Backward" in each["op"]]
    assert of_backward
    assert all(re.match(r"sized.py:\d+ in (\w+\.forward|step)$", each["site"]) for each in of_backward)
    assert peak["largest_batch"] == pytest.approx(searched, rel=0.1)
    assert not any(each["breakdown"] for each in job.summary["devices"])


@pytest.mark.parametrize("model", ["transformer", "convolutional"])
def test_on_the_cpu_the_peak_is_that_of_memtracker(model, job):
    job.python(
        f"""
        import otelprof
        from loops import sized
        from torch.distributed._tools.mem_tracker import MemTracker

        step = sized.trainer(sized.{model}, "cpu")
        for _ in range(3):
            step(8)
        otelprof.stop()
        tracker = MemTracker()
        tracker.track_external(step.model, step.optimizer)
        with tracker:
            step(8)
        print(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
        """,
        PYTHONPATH=ROOT / "tests",
    )
    (peak,) = job.summary["peaks"]
    assert peak["bytes"] == pytest.approx(int(job.stdout), rel=0.02)
    sizes = by_category(peak)
    assert sizes["optimizer_state"] == pytest.approx(2 * sizes["parameters"], rel=0.01)


def test_savings_are_near_what_the_changes_give(job):
    simulate(
        job,
        """
        step = sized.trainer(sized.transformer, "cuda")

        def print_peak():
            torch.cuda.reset_peak_memory_stats()
            for _ in range(4):
                step(64)
            print(torch.cuda.max_memory_allocated())

        print_peak()
        otelprof.stop()
        step.model.recomputes = True
        print_peak()
        step.model.recomputes = False
        step.model.forward = torch.autocast("cuda", torch.bfloat16)(step.model.forward)
        print_peak()
        """,
    )
    plain, recomputing, narrow = map(int, job.stdout.split())
    savings = next(each for each in job.summary["peaks"] if each["device"] == "cuda:0")["savings_bytes"]
    assert plain - recomputing <= savings["checkpointing"] <= 1.25 * (plain - recomputing)
    assert savings["narrower_type"] == pytest.approx(plain - narrow, rel=0.25)


def test_a_job_with_ample_room_does_not_pay_for_the_allocators_tracker(job):
    body = "import gpu\nfrom loops import sized\nstep = sized.trainer(sized.transformer, 'cuda')\n"
    job.python(body + "for _ in range(4): step(8)", SIMGPU_MIB=40_000, **doubles.variables())
    peak = next(each for each in job.summary["peaks"] if each["device"] == "cuda:0")
    assert by_category(peak).keys() == {"parameters", "gradients", "optimizer_state", "unknown"}


def test_compare_counts_what_was_there_before_the_step(job):
    for run, batch in (("a", 512), ("b", 128)):
        job.python(
            f"""
            model = torch.nn.Sequential(torch.nn.Embedding(100_000, 256), torch.nn.Linear(256, 16))
            optimizer = Descent(model[0].requires_grad_(False) and model[1].parameters())
            for _ in range(5):
                model(torch.randint(100_000, ({batch}, 16))).mean().backward()
                optimizer.step()
            """,
            OTELPROF_RUN_ID=run,
        )
    found = json.loads(job.run("otelprof", "compare", "out/a", "out/b", "--json").stdout)
    assert found["peak_memory"][-1]["change"] == pytest.approx(-0.06, abs=0.005)


MAKE = "make = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
WAYS = {
    "a larger batch": (
        "for batch in [24] * 8 + [{batch}]: step(batch)",
        {"batch": 400},
        r"larger than usual: \[400, 128, 256\], against at most \[24, 128, 256\]",
        "Cap a batch",
    ),
    "growth": (
        "kept = []\nfor _ in range(90):\n"
        "    kept.append(step.model(torch.zeros(4, 128, 256).cuda()){detach}), step(24)",
        {"detach": ""},
        r"had grown by .*: tensors from sized.py:\d+ in .* are kept with their autograd graph",
        "detach",
    ),
    "fragmentation": (
        f"{MAKE}step(4); [make(100) for _ in range(8)]\n"
        "held = [make(20) for _ in range(40)][::5]\n"
        "step(4); make(400)",
        {},
        "reserved but unused",
        "expandable_segments",
    ),
    "another process": (
        "gpu.take_memory({taken})\nfor _ in range(3): step(64)",
        {"taken": 700},
        "held outside",
        "another process",
    ),
    "too large a model": (
        "step = sized.trainer(sized.transformer, 'cuda', width={width})\nfor _ in range(3): step(1)",
        {"width": 1536},
        r"The model cannot fit: .* it needs 1.5 GiB",
        "No smaller batch will do",
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.long
def test_each_way_to_run_out_gets_its_reason_and_its_advice_works(way, job):
    body, values, reason, advice = WAYS[way]
    body = "step = sized.trainer(sized.transformer, 'cuda')\n" + body
    simulate(job, body.format(**values), status=1)
    summary = job.summary
    assert re.search(reason, summary["verdict"]), summary["verdict"]
    assert advice in summary["advice"]
    if way == "a larger batch":
        assert "pytorch.memory.holders" in "".join(each.read_text() for each in job.out.glob("*/*.jsonl"))
        simulate(job, body.format(batch=re.search(r"which is (\d+) such", summary["advice"])[1]))
    elif way == "fragmentation":
        simulate(job, body, PYTORCH_ALLOC_CONF="expandable_segments:True")
    elif way in ("growth", "another process"):
        simulate(job, body.format(detach=".detach()", taken=0))


def test_an_evaluation_that_gathers_its_outputs_is_named_with_the_librarys_line(job):
    library = job.folder / "site-packages/metrics.py"
    library.parent.mkdir()
    library.write_text("import torch\ndef join(outputs):\n    return torch.cat(outputs)")
    simulate(
        job,
        """
        sys.path.append(os.path.abspath("site-packages"))
        import metrics
        model = torch.nn.Linear(4, 4096, device="cuda")
        train([torch.ones(2, 4, device="cuda")] * 5, model)
        model.eval()
        with torch.no_grad():
            metrics.join([model(torch.ones(2048, 4, device="cuda")) for _ in range(20)])
        """,
        status=1,
    )
    summary = job.summary
    assert "That was in evaluation, at metrics.py:3 in join." in summary["verdict"]
    assert re.search(r"piles up: 64\d\.\d MiB after 20 calls", summary["verdict"]), summary["verdict"]
    assert [peak["largest_batch"] for peak in summary["peaks"]] == [None] * len(summary["peaks"])


def test_a_late_leak_on_a_device_with_ample_room_gets_its_line_and_has_no_graph(job):
    body = """
        model, kept = torch.nn.Linear(4, 4096, device="cuda"), []

        def batches():
            for number in range(90):
                yield (batch := torch.ones(256, 4, device="cuda"))
                if number >= 10:
                    kept.append(model(batch).detach())

        train(batches(), model)
        """
    simulate(job, body, SIMGPU_MIB=40_000)
    (found,) = (found for found in job.summary["findings"] if found["subject"] == "device")
    assert re.search(r": tensors from train.py:\d+ in batches are kept\.$", found["title"])
    assert "detach" not in found["advice"]


def test_expandable_segments_are_not_advised_to_a_job_that_has_them(job):
    body = f"{MAKE}step = sized.trainer(sized.transformer, 'cuda')\nstep(4)\n"
    body += "held = [make(4) for _ in range(220)][{kept}]\nstep(4); make(400)"
    expandable = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    simulate(job, body.format(kept="::5"), status=1, **expandable)
    assert "even with expandable segments, so make the small tensors" in job.summary["advice"]
    simulate(job, body.format(kept=":44"), **expandable)


def test_childrens_own_pages_count_and_shared_ones_do_not(job):
    job.python(
        """
        shared = torch.ones(100 << 20)

        class Samples(torch.utils.data.Dataset):
            def __getitem__(self, index):
                self.own = self.own if index else torch.ones(25 << 20)
                return torch.ones(2, 4)

        loader = torch.utils.data.DataLoader(Samples(), None, sampler=range(600), num_workers=1)
        train(time.sleep(0.01) for _ in loader)
        """
    )
    assert 100 * MIB < job.summary["ranks"][0]["children_bytes"] < 250 * MIB


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.skipif(not EVIDENCE.is_dir(), reason="the public files are absent")
@pytest.mark.parametrize("name", ["snapshots/training.pickle", "snapshots/inference.pickle"])
def test_public_snapshots(name):
    expected = json.loads((EVIDENCE / "expected.json").read_text())[name]
    (peak,) = json.loads(invoke("summary", EVIDENCE / name, "--json").stdout)["peaks"]

    def held_at(line):
        return sum(
            each["bytes"] for each in peak["holders"] if (each["site"] or "").partition(" in ")[0] == line
        )

    assert (peak["bytes"], held_at("")) == (expected["peak_bytes"], expected["bytes_without_a_line"])
    assert {line: held_at(line) for line in expected["bytes_by_line"]} == expected["bytes_by_line"]


def test_a_snapshot_that_torch_writes_after_running_out(job):
    simulate(
        job,
        """
        torch.cuda.memory._record_memory_history(stacks="python")
        held = torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.memory._dump_snapshot("before.pickle")
        try:
            more = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
            torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            torch.cuda.memory._dump_snapshot("after.pickle")
        """,
    )
    before, after = job.folder / "before.pickle", job.folder / "after.pickle"
    verdict = json.loads(invoke("summary", after, "--json").stdout)["verdict"]
    assert re.search(r"600.0 MiB failed on cuda:0. Tensors held 700.0 MiB.* at train.py:\d+", verdict)
    assert "from 600.0 MiB to 700.0 MiB: +16.7%" in invoke("compare", before, after).stdout


def test_a_snapshot_runs_no_code_and_bad_ones_are_refused(tmp_path, monkeypatch):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / "memory.pickle"
    for content, cause in (
        ({"segments": Runs()}, "only plain values"),
        ({"segments": [{}]}, "not a CUDA memory snapshot"),
    ):
        file.write_bytes(pickle.dumps(content))
        assert cause in (result := invoke("summary", file)).stderr
        assert result.exit_code != 0
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(pickles, "MAX_BYTES", 8)
    assert "over the limit" in invoke("summary", file).stderr
