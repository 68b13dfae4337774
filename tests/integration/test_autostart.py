import re

import pytest
from support.jobs import eventually, free_port, scrape, targets, torchrun, total


def test_with_the_variable_unset_nothing_of_ours_is_imported(job):
    job.run("python", "-c", "import sys; print(*sys.modules)", OTELPROF=None)
    assert not [
        name for name in job.stdout.split() if name.startswith(("otelprof", "wrapt", "opentelemetry"))
    ]


def test_without_torch_little_is_imported(job):
    job.run("python", "-c", "import sys; print(*sys.modules)")
    loaded = [name for name in job.stdout.split() if name.startswith(("otelprof", "opentelemetry", "torch"))]
    assert sorted(loaded) == [
        "otelprof",
        "otelprof.core",
        "otelprof.core.imports",
        "otelprof.runtime",
        "otelprof.runtime.autostart",
    ]


def test_an_unedited_job_is_recorded(job):
    job.python("train(range(5)); print('done')", OTELPROF_SLOW_FACTOR=1e6)
    assert job.stdout == "done\n"
    (line,) = job.stderr.splitlines()
    assert f"traces to {job.out}" in line
    assert "metrics at http://127.0.0.1:" in line
    assert [step.number for step in job.steps] == [0, 1, 2]
    assert job.steps[0].find("aten::linear")
    resource = job.steps[0].resource
    assert (resource["service.name"], resource["pytorch.rank"], resource["pytorch.world_size"]) == (
        "train",
        0,
        1,
    )
    assert resource["otelprof.run.id"] == job.processes[0]["run_id"]
    assert {"service.instance.id", "host.name", "process.pid", "pytorch.version", "pytorch.local_rank"} < set(
        resource
    )


def test_a_process_that_only_imports_torch_is_silent(job):
    job.python("import threading; print(threading.active_count())")
    assert (job.stdout, job.stderr, job.out.exists()) == ("1\n", "", False)


@pytest.mark.parametrize("switch", [None, "0"])
def test_opentelemetry_instrument_starts_it_unless_told_not_to(job, switch):
    exporters = {
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
    }
    job.run("opentelemetry-instrument", "python", job.script("train(range(2))"), OTELPROF=switch, **exporters)
    assert job.out.exists() == (switch is None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OTELPROF_LEVEL": "fast"}, "OTELPROF_LEVEL='fast' is not allowed: use auto"),
        ({"OTELPROF": "maybe"}, "use 1 or 0"),
        ({"CXX": "no-such-compiler"}, "Install g++"),
        ({"CXX": "false"}, "Point CXX at g++"),
    ],
)
def test_a_wrong_set_up_costs_one_message(job, variables, message):
    cache = {"OTELPROF_CACHE_DIR": job.folder / "cache", "TMPDIR": job.folder}
    job.python("train(range(2)); print('done'); sys.exit(3)", status=3, **cache, **variables)
    assert job.stdout == "done\n"
    assert message in job.stderr.splitlines()[0]
    # With no probe it still runs, and says where its traces go.
    assert len(job.stderr.splitlines()) == 1 + ("CXX" in variables)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_loader_workers_stay_silent(job, method):
    job.python(f"""
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                for _ in range(200):
                    torch.ones(4).requires_grad_().sum().backward()
                threads = [open(name).read() for name in __import__("glob").glob("/proc/self/task/*/comm")]
                assert "otelprof-drain\\n" not in threads
                return torch.ones(4)

        for _ in range(200):
            torch.ones(1)
        if __name__ == "__main__":
            train(torch.utils.data.DataLoader(Data(), 2, num_workers=2, multiprocessing_context="{method}"))
        """)
    assert len(job.said) == 1
    (process,) = job.processes
    assert process["steps"]["train"]["steps"] == 4
    kinds = sorted(file.suffix for file in job.out.rglob("*.*"))
    assert kinds == [".json", ".jsonl", ".ops", ".recorded", ".rollup", ".rows"]


def test_each_rank_under_torchrun_has_its_own_port(job):
    port = free_port(run_of=2)
    script = job.script("""
        torch.distributed.init_process_group("gloo")
        train(range(5), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
        list(until("end"))
        torch.distributed.destroy_process_group()
        """)
    launcher = job.start(*torchrun(), script, OTEL_EXPORTER_PROMETHEUS_PORT=port)
    eventually(lambda: targets(job.out) == [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"])
    for rank in (0, 1):
        eventually(
            lambda r=rank: total(scrape(f"127.0.0.1:{port + r}"), "otelprof_step_number", rank=str(r)) == 4
        )
    job.touch("end")
    job.finish(launcher)
    assert len(job.said) == 2
    assert [(process["rank"], process["world_size"]) for process in job.processes] == [(0, 2), (1, 2)]
    assert len(list(job.out.glob("*/*.summary.json"))) == 2


def test_ranks_with_no_launcher_in_common_agree_on_a_run_id(job):
    script = job.script("""
        torch.distributed.init_process_group("gloo")
        train(range(5), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
        list(until("end"))
        """)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [job.start("python", script, RANK=rank, **group) for rank in (0, 1)]
    eventually(lambda: len(targets(job.out)) == 2)
    job.touch("end")
    for rank in ranks:
        job.finish(rank)
    assert [process["rank"] for process in job.processes] == [0, 1]


def test_spawned_trainers_record_and_their_parent_does_not(job):
    job.python(
        f"""
        def work(rank):
            address = "tcp://127.0.0.1:{free_port()}"
            torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
            train(range(4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
        """
    )
    assert [(process["rank"], process["steps"]["train"]["steps"]) for process in job.processes] == [
        (0, 4),
        (1, 4),
    ]


@pytest.mark.parametrize(
    ("variables", "run_id", "scheduler_id"),
    [
        ({"OTELPROF_RUN_ID": "../a b", "SLURM_JOB_ID": "7"}, "../a b", "7"),
        ({"SLURM_JOB_ID": "7", "TORCHELASTIC_RUN_ID": "x"}, "7-[0-9a-f]{8}", "7"),
        ({"TORCHELASTIC_RUN_ID": "x"}, "x-[0-9a-f]{8}", "x"),
    ],
)
def test_run_ids(variables, run_id, scheduler_id, record, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with record() as run:
        pass
    assert re.fullmatch(run_id, run.summary["run_id"])
    assert run.summary["scheduler_id"] == scheduler_id


def test_spawned_workers_with_no_process_group_share_a_run(job):
    job.python("""
        def work(rank):
            train(range(2))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
        """)
    assert len(job.processes) == 2
