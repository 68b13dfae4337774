"""Advice names the line that built the loader, the optimizer or the trainer, and an option that it takes."""

import ast
import inspect
import linecache
from pathlib import Path

import pytest
import torch
from support.models import Training
from support.spans import steps_in
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from otelprof.analysis import edits
from otelprof.analysis.detectors import compilation
from otelprof.ingest.stored import folders


class Numbers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"values": torch.full((4,), float(index))}


class Regression(nn.Linear):
    def forward(self, values):
        return {"loss": super().forward(values).square().mean()}


def process_of(run):
    (process,) = folders.latest(run.folder).processes
    return process


def source_at(site):
    return linecache.getline(site.file, site.line).strip()


def options_of(framework, **names):
    """The arguments that all of the framework's options stand for."""
    options = ", ".join(edits.OPTIONS[framework].values()).replace("{}", "2")
    return eval(compile(ast.parse(f"dict({options})", mode="eval"), "options", "eval"), names)


def test_the_training_loader_is_told_from_those_that_are_read_before_and_after_it(record):
    class OwnLoader(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset, batch_size=2)

    with record() as run:
        model = Regression(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        training = OwnLoader(Subset(Numbers(), range(6)))
        other = DataLoader(TensorDataset(torch.ones(4, 4)))
        list(other)
        for batch in training:
            model(**batch)["loss"].backward()
            optimizer.step()
        with torch.no_grad():
            list(other)
    process = process_of(run)
    workers, fused = edits.edit_for(process, "workers", 3), edits.edit_for(process, "fused_optimizer")
    assert source_at(workers.site).startswith("training = ")
    assert workers.instruction == f"Pass num_workers=3 to the OwnLoader at test_built.py:{workers.site.line}"
    assert (source_at(fused.site).split(" = ")[0], fused.option) == ("optimizer", "fused=True")
    assert process.built["dataset"].site.function.endswith("__getitem__")
    assert (process.built["dataset"].class_name, process.built["dataset"].library) == ("Numbers", "")
    assert edits.edit_for(process, "autocast") == edits.Edit()


class Adam(torch.optim.Adam):
    """Another library's optimizer may have the name of torch's."""


@pytest.mark.parametrize(
    "build", [Adam, torch.optim.RMSprop, lambda parameters: torch.optim.Adam(parameters, fused=True)]
)
def test_only_an_unfused_optimizer_of_torchs_with_that_argument_is_told_to_fuse(build, record):
    with record() as run:
        model = nn.Linear(4, 1)
        optimizer = build(model.parameters())
        model(torch.ones(4)).backward()
        optimizer.step()
    edit = edits.edit_for(process_of(run), "fused_optimizer")
    assert (edit.site.file, edit.option) == (__file__, "")


@pytest.mark.slow
def test_what_the_trainer_of_transformers_builds_is_edited_where_the_trainer_was_built(record, tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, use_cpu=True, optim="adamw_torch", save_strategy="no", report_to="none"
    )
    with record() as run:
        trainer = transformers.Trainer(Regression(4, 1), arguments, train_dataset=Numbers())
        trainer.train()
    process = process_of(run)
    for change in edits.OPTIONS["transformers"]:
        edit = edits.edit_for(process, change)
        assert source_at(edit.site).startswith("trainer = ")
        assert "to the arguments of the Trainer at test_built.py" in edit.instruction
    process.built["trainer"].missing_arguments = ["train_sampling_strategy"]
    assert edits.edit_for(process, "group_by_length").option == "group_by_length=True"


@pytest.mark.slow
def test_the_arguments_of_transformers_and_trl_take_each_option(tmp_path):
    transformers, trl = pytest.importorskip("transformers"), pytest.importorskip("trl")
    options = options_of("transformers")
    for arguments in (transformers.TrainingArguments, trl.SFTConfig):
        assert set(options) <= set(inspect.signature(arguments).parameters)
        # TF32 is refused without a GPU.
        arguments(tmp_path, use_cpu=True, **{**options, "tf32": None})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_takes_each_option_and_leaves_the_users_loader_and_optimizer_theirs(record, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression(4, 1)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = options_of("lightning", ModelCheckpoint=lightning.pytorch.callbacks.ModelCheckpoint)
    options |= {"max_steps": 3, "logger": False, "default_root_dir": tmp_path, "enable_progress_bar": False}
    with record() as run:
        loader = DataLoader(Numbers(), batch_size=2)
        trainer = lightning.Trainer(accelerator="cpu", **options)
        trainer.fit(Module(), loader)
    process = process_of(run)
    lines = {"workers": "loader = ", "fused_optimizer": "return torch.optim", "autocast": "trainer = "}
    for change, start in lines.items():
        assert source_at(edits.edit_for(process, change).site).startswith(start)
    assert edits.framework(process) == "lightning"


def test_a_librarys_dataset_has_the_ops_of_its_samples_and_the_loop_has_none(record):
    with record(level="deep") as run:
        model = Regression(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for (values,) in DataLoader(TensorDataset(torch.ones(12, 4)), batch_size=2):
            model(values)["loss"].backward()
            optimizer.step()
    sites = {op.op: op.site.function for op in process_of(run).tables.ops() if op.phase == "data"}
    assert sites["aten::select"].endswith("__getitem__")
    assert sites["aten::stack"] == "default_collate"


def test_a_checkpoint_has_the_bytes_of_all_files_that_its_step_saves(record, tmp_path):
    if not Path("/proc/thread-self/io").exists():
        pytest.skip("this kernel does not count what a thread writes")
    files = [tmp_path / "first.pt", tmp_path / "second.pt"]
    with record() as run:
        for file in files:
            torch.save(torch.ones(100_000)[:10], file)
    assert process_of(run).checkpoint_bytes == pytest.approx(sum(file.stat().st_size for file in files), 0.2)


@pytest.mark.slow
def test_a_compiled_model_of_torchs_own_is_named_by_the_line_that_calls_it(record):
    torch._dynamo.reset()
    with record() as run:
        model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager", dynamic=False)
        optimizer = torch.optim.SGD(model.parameters())
        for size in range(2, 7):
            model(torch.ones(size, 4)).sum().backward()
            optimizer.step()
    (found,) = compilation.find(process_of(run))
    assert source_at(found.site).startswith("model(torch.ones(size")
    assert f"the model that is called at test_built.py:{found.site.line}" in found.title


def test_a_stall_in_a_loader_has_the_stack_of_the_worker_that_is_stuck(job):
    job.python(
        """
        import glob, multiprocessing, threading
        entered, release = (multiprocessing.get_context("fork").Event() for _ in range(2))

        class Samples(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return self.read_sample(index)

            def read_sample(self, index):
                if index == 2:
                    entered.set()
                    release.wait()
                return torch.ones(2, 4)

        def release_once_reported():
            for _ in range(600):
                if any("in read_sample" in open(file).read() for file in glob.glob("out/*/*.jsonl")):
                    break
                time.sleep(0.1)
            release.set()

        def batches():
            loader = iter(torch.utils.data.DataLoader(
                Samples(), None, sampler=range(4), num_workers=2, multiprocessing_context="fork"))
            threading.Thread(target=release_once_reported).start()
            entered.wait()
            yield from loader

        train(batches())
        """,
        OTELPROF_STALL_AFTER="2s",
    )
    # A busy machine can make other steps stall too.
    incidents = folders.latest(job.folder / "out").first.incidents
    workers = [worker for incident in incidents for worker in incident.workers]
    assert any(worker.site.function.endswith("read_sample") and worker.is_forked for worker in workers)
    stacks = "".join(step.get("code.stacktrace", "") for step in steps_in(job.folder / "out"))
    assert "in read_sample" in stacks.partition("The DataLoader's worker with pid")[2]


def test_a_save_that_cannot_open_its_file_leaves_no_checkpoint_open(record, tmp_path):
    with record() as run:
        training = Training()
        training.run(2)
        with pytest.raises(RuntimeError, match="does not exist"):
            torch.save({}, tmp_path / "missing" / "saved.pt")
        training.run(2)
    assert [len(step.find("checkpoint")) for step in run.steps[:4]] == [0, 0, 1, 0]
    assert run.steps[2].find("checkpoint")[0].children == []
