"""What is said of loaders, of a framework's loop and of checkpoints."""

import pytest
from support.made_up import MS, line, made_up, of_rows, step

from otelprof.analysis.detectors import checkpoints, hot_code, periodic, restarts
from otelprof.tables.memory import Memory
from otelprof.tables.process import Built
from otelprof.tables.rows import WorkerLine
from otelprof.tables.run import Run
from otelprof.tables.site import NO_SITE, Site

MIB = 1 << 20
LOOP = Site("/job/train.py", 30, "train")
DECODE = Site("/job/data.py", 12, "Images.__getitem__")
RESIZE = Site("/lib/site-packages/vision/transforms.py", 354, "Resize.forward")
LOADER = Built(Site("/job/train.py", 20, "main"), "", "DataLoader")
TRAINER = Built(Site("/job/train.py", 25, "main"), "transformers", "Trainer")


def starved(data_ms, rest_ms=10, workers=0, waits=False, lines=(), built=None, **fields):
    """Its loading computes, unless it `waits`."""
    of_each_step = {"lines": list(lines), "cpu_ns": round((rest_ms + (0 if waits else data_ms)) * MS)}
    if workers:
        of_each_step["worker_lines"] = [WorkerLine(DECODE, NO_SITE, int(not waits), int(waits))]
    process = made_up(
        {"data": data_ms, "backward": rest_ms},
        steps=400,
        of_each_step=of_each_step,
        loader_workers=workers,
        built=built or {"loader": LOADER},
        **{"cores": 16, "threads": 1} | fields,
    )
    (found,) = hot_code.find(process)
    return found


@pytest.mark.parametrize(
    ("job", "advice"),
    [
        ({"data_ms": 30}, "give it 3. Pass num_workers=3 to the DataLoader at train.py:20."),
        ({"data_ms": 30, "workers": 2}, "from 2 to 8."),
        ({"data_ms": 30, "workers": 2, "cores": 4}, "from 2 to 3."),
        ({"data_ms": 30, "workers": 2, "cores": 2, "waits": True}, "from 2 to 8."),
        ({"data_ms": 30, "cores": 1, "waits": True}, "give it 3."),
        ({"data_ms": 30, "cores": 4, "threads": 4}, "with torch.set_num_threads(2)."),
        ({"data_ms": 30, "cores": 12, "cores_of_rank": 12, "ranks_on_host": 8}, "give it 3."),
    ],
)
def test_workers_are_advised_as_far_as_they_have_cores_or_need_none(job, advice):
    assert advice in starved(**job).advice


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"data_ms": 30, "cores": 1}, "no core to spare"),
        ({"data_ms": 30, "cores": 8, "ranks_on_host": 8}, "no core to spare"),
        ({"data_ms": 30, "cores": 3, "workers": 2}, "no core to spare"),
        ({"data_ms": 4, "cores": 2, "threads": 2}, "no core to spare"),
        ({"data_ms": 0.4, "rest_ms": 0.5}, "passing a batch between processes"),
    ],
)
def test_workers_that_would_not_help_are_not_advised(job, reason):
    advice = starved(**job).advice
    assert advice.startswith("Prepare the samples once")
    assert reason in advice
    assert "num_workers" not in advice


def test_the_loader_of_a_trainer_gets_the_trainers_option():
    built = {"trainer": TRAINER, "loader": Built(TRAINER.site, "transformers", "DataLoader")}
    found = starved(30, built=built)
    assert "dataloader_num_workers=3 to the arguments of the Trainer at train.py:25" in found.advice


def test_an_iterable_dataset_is_to_be_split_between_workers():
    dataset = Built(Site("/job/data.py", 8, "Stream.__iter__"), "", "Stream")
    assert "get_worker_info" in starved(30, built={"loader": LOADER, "dataset": dataset}).advice


@pytest.mark.parametrize(
    ("sampled", "named", "names_loader"),
    [(DECODE, DECODE, False), (RESIZE, RESIZE, True), (LOOP, LOADER.site, True)],
)
def test_the_line_that_asks_for_a_batch_is_never_named(sampled, named, names_loader):
    found = starved(30, lines=[line(sampled, 30, "data"), line(LOOP, 10, "backward", in_model=True)])
    assert found.site is named
    assert "train.py:30" not in found.title
    assert ("The loader is built at train.py:20." in found.title) == names_loader


def test_a_frameworks_loop_is_no_hot_code_but_a_callback_is_even_in_short_steps():
    callback = Site("/job/train.py", 5, "on_batch_end")
    lines = [line(LOOP, 0.3), line(callback, 0.3), line(LOOP, 0.4, "backward", in_model=True)]
    # This sample fell at a phase's edge.
    lines.append(line(callback, 0.01, "optimizer"))
    process = made_up({"other": 0.6, "backward": 0.4}, steps=1000, of_each_step={"lines": lines})
    assert [found.site for found in hot_code.find(process)] == [callback]


def saving(steps, every, save_ms, step_ms=30, first=1, **fields):
    rows = (
        step(number, {"forward": step_ms, "checkpoint": 0 if number % every else save_ms})
        for number in range(first, steps + 1)
    )
    return of_rows(rows, **fields)


@pytest.mark.parametrize(("steps", "every"), [(199, 25), (4900, 1000)])
def test_the_period_of_checkpoints_is_the_steps_between_them(steps, every):
    (found,) = checkpoints.find(saving(steps, every, 60 * every))
    assert found.title.endswith(f"each, every {every} steps.")


def test_the_advised_interval_makes_saving_cheap_and_is_the_trainers_option():
    process = saving(200, 10, 300, built={"trainer": TRAINER})
    (found,) = checkpoints.find(process)
    assert "save_steps=200 to" in found.advice
    assert found.site is TRAINER.site
    assert found.claimed_ns == pytest.approx(19 * 300 * MS)
    assert not list(checkpoints.find(saving(2000, 200, 300)))


@pytest.mark.parametrize(
    ("written_mib", "ranks", "is_found"), [(576, 1, True), (30, 1, False), (576, 24, False)]
)
def test_a_checkpoint_far_larger_than_the_model_is_found_at_a_smaller_share(written_mib, ranks, is_found):
    process = saving(200, 25, 100, checkpoint_bytes=written_mib * MIB, world_size=ranks)
    process.steps["train"].memory = Memory(8 * MIB, 0, 16 * MIB, 0, 0, "", "")
    found = list(checkpoints.find(process))
    assert len(found) == is_found
    if is_found:
        assert "writes 576.0 MiB, and the model and its optimizer hold 24" in found[0].title
        assert "clone()" in found[0].advice


@pytest.mark.parametrize(
    ("step_ms", "every", "save_ms", "advice"),
    [
        (10, 100, 1, "Mend what ends the job, since"),
        (10_000, 500, 1, "Save every 60 s, or 6 steps, and not every 500."),
        (10_000, 500, 20_000, "or 89 steps, and not every 500."),
        (10_000, 100, 20_000, "Saving every 100 steps is about right."),
    ],
)
def test_how_often_to_save_after_a_restart(step_ms, every, save_ms, advice):
    attempts = [
        saving(1000 * (attempt + 1), every, save_ms, step_ms, first=1000 * attempt + 1, attempt=attempt)
        for attempt in range(2)
    ]
    (found,) = restarts.find(Run(attempts))
    assert advice in found.advice


def test_what_an_unknown_framework_builds_as_it_trains_has_no_line():
    lines = [line(LOOP, 30, "data"), line(LOOP, 10, "backward", in_model=True)]
    found = starved(30, lines=lines, built={"loader": Built(LOOP, "unknown_framework", "DataLoader")})
    assert found.site is None
    assert "train.py:30" not in found.title + found.advice


def test_a_cost_that_recurs_inside_a_frameworks_loop_is_not_put_down_to_the_call_of_that_loop():
    def row(number):
        logging = 40 if number % 10 == 0 else 1
        lines = [line(LOOP, logging), line(LOOP, 10, "backward", in_model=True)]
        return step(number, {"other": logging, "backward": 10}, lines=lines)

    (found,) = periodic.find(of_rows(map(row, range(200))))
    assert found.site is None
    assert found.title.endswith("more outside the model.")
