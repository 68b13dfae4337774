"""Ways in which jobs get slow or fail. Each group names the public reports on which its jobs are modelled."""

import gc
import io
import json
import mmap
import os
import random
import resource
import signal
import subprocess
import tempfile
import threading
import time
import tracemalloc

import torch
import torch.distributed as dist

from benchmarks.catalogue.training import Training, busy_processes, case, loader

INPUT, STRAGGLER, MEMORY, CPU = "INPUT", "STRAGGLER", "CREEP|MEMORY|RSS", "HIGH.*CPU"


def compute(seconds):
    end = time.thread_time() + seconds
    return all(time.thread_time() < end for _ in iter(int, 1))


# Data: Fast-LLM PR 567, mmpretrain 196 and pytorch 15849.


@case("waiting for data.*no workers", INPUT)
def loader_without_workers():
    Training().run(loader(80, lambda _: 0.015))


@case("waiting for data.*num_workers from 1", INPUT)
def too_few_workers():
    Training().run(loader(60, lambda _: 0.04, num_workers=1))


@case("Step 60 was slow.*DataLoader", INPUT)
def one_slow_sample():
    Training().run(loader(100, lambda index: 0.8 * (index == 60)))


@case("each epoch.*persistent_workers", INPUT)
def workers_restart():
    training, batches = Training(), loader(25, num_workers=1, worker_init_fn=lambda _: time.sleep(0.3))
    for _ in range(5):
        training.run(batches)


@case(r"at step (79|8[01]):.* in data", INPUT)
def storage_slows_down():
    Training().run(loader(160, lambda index: 0.008 * (index >= 80)))


@case("One step in 16.* in data", INPUT)
def each_new_shard_is_opened_late():
    Training().run(loader(130, lambda index: 0.15 * (index % 16 == 15)))


@case("in stream", INPUT)
def own_loader():
    def stream():
        for _ in range(60):
            time.sleep(0.03)
            yield None

    Training().run(stream())


@case("in augment", INPUT)
def augmentation_on_the_training_thread():
    def augment():
        return torch.randn(256, 256).sort().values.sort(0).values

    Training().run(augment() for _ in range(120))


# Code in every step: variations on wandb 2268.


@case("in tokenize")
def pure_python_in_each_step():
    def tokenize():
        count = 0
        for word in range(100_000):
            count += word % 7

    for _ in Training().steps(200):
        tokenize()


@case("in log_weights")
def logging_in_each_step():
    def log_weights():
        json.dumps(training.layers[0].weight[:32].tolist())

    for _ in (training := Training()).steps(150):
        log_weights()


@case("backward pass, at .* in check_gradient")
def slow_gradient_hook():
    def check_gradient(gradient):
        time.sleep(0.008)

    training = Training()
    training.layers[0].weight.register_hook(check_gradient)
    training.run([None] * 120)


@case("garbage collector")
def collecting_in_each_step():
    for _ in Training().steps(25):
        gc.collect()


@case("Checkpoints take")
def saving_too_often():
    for _ in (training := Training()).steps(80):
        torch.save([training.model.state_dict(), torch.ones(3_000_000)], io.BytesIO())


@case("Evaluations take")
def evaluating_too_often():
    for number in (training := Training()).steps(60):
        if number % 5 == 4:
            training.model.eval()
            with torch.no_grad():
                for batch in loader(40):
                    training.model(batch)
            training.model.train()


# Costs that recur: wandb 2268, and garbage collection in Lin et al., OSDI 2025.


@case("One step in 5.*in log_histograms")
def logging_every_few_steps():
    def log_histograms():
        time.sleep(0.1)

    for number in Training().steps(80):
        number % 5 or log_histograms()


@case("One step in 2.*in flush")
def flushing_every_other_step():
    def flush():
        time.sleep(0.012)

    for number in Training().steps(150):
        number % 2 or flush()


@case("(Every|One step in).*in sync_to_bucket")
def uploading_on_a_timer():
    def sync_to_bucket():
        time.sleep(0.1)

    due, end, training = 0, time.monotonic() + 4.5, Training()
    while time.monotonic() < end:
        training.step()
        if time.monotonic() > due:
            due = time.monotonic() + 0.6
            sync_to_bucket()


@case("garbage collector")
def garbage_piles_up():
    objects = [[] for _ in range(2_000_000)]
    for number in Training().steps(100):
        number % 20 or gc.collect()
    objects.clear()


# Single steps: variations on the uneven lengths in Lin et al.


@case("Step 50 was slow.*in fetch_config")
def one_blocking_call():
    def fetch_config():
        time.sleep(0.7)

    for number in Training().steps(90):
        number != 50 or fetch_config()


@case(r"Step 50 was slow.*\[8192, 256\].*\[256, 256\]")
def one_oversized_batch():
    Training().run(torch.ones(8192, 256) if number == 50 else None for number in range(90))


@case("torch.compile")
def recompiling():
    training = Training()
    training.model = torch.compile(training.model, backend="aot_eager", dynamic=False)
    training.run(torch.ones(256 + (number == 50), 256) for number in range(90))


@case("Step 50 was slow.*(svd|in project)")
def one_costly_op():
    def project():
        torch.linalg.svd(torch.randn(1200, 1200))

    for number in Training().steps(90):
        number != 50 or project()


# Changes: lucent 45 and peft PR 2761.


@case("bit by bit.*in forward.*in watch")
def hooks_pile_up():
    def watch(*_):
        time.sleep(0.0001)

    for _ in (training := Training()).steps(140):
        training.layers[0].register_forward_hook(watch)


@case("bit by bit.*in summarise")
def a_list_is_summed_anew():
    def summarise():
        return sum(map(abs, losses))

    losses = []
    for _ in Training().steps(200):
        losses += [1.0] * 2000
        summarise()


@case(r"at step (99|10[01]):.*in track_average")
def extra_work_from_one_step_on():
    def track_average():
        time.sleep(0.006)

    for number in Training().steps(220):
        number < 100 or track_average()


@case(r"at step (7[89]|8[0-2]):.*inputs 2.0 times")
def longer_inputs_from_one_step_on():
    Training().run(torch.ones(256 * (1 + (number >= 80)), 256) for number in range(160))


@case(r"at step (7[89]|8[0-2]):.*in (backward|optimizer)")
def layers_are_unfrozen():
    training = Training()
    training.layers[:4].requires_grad_(False)
    for number in training.steps(200):
        training.layers.requires_grad_(True) if number == 80 else None


# The host: pytorch 77139, and variations on the bad workers in Lin et al.


@case("for a core", CPU)
def crowded_host():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with busy_processes(2):
        Training().run([None] * 80)


@case("for a core", CPU)
def a_neighbour_arrives():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    (training := Training()).run([None] * 80)
    with busy_processes(2):
        training.run([None] * 60)


@case(r"8 threads on 1 core", CPU)
def too_many_threads():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(8)
    Training().run([None] * 100)


@case("whole process")
def frozen():
    for number in Training().steps(90):
        if number == 50:
            subprocess.Popen(
                ["sh", "-c", f"sleep 0.1; kill -STOP {os.getpid()}; sleep 0.8; kill -CONT {os.getpid()}"]
            )


@case("GIL.*uploader")
def a_thread_takes_the_gil_once():
    uploader = threading.Thread(target=lambda: sum(range(60_000_000)), name="uploader")
    for number in Training().steps(90):
        number != 50 or uploader.start()


@case("GIL.*metrics")
def a_thread_keeps_taking_the_gil():
    threading.Thread(target=compute, args=(30,), name="metrics", daemon=True).start()
    Training().run([None] * 14)


@case("pages")
def paging():
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(random.randbytes(2**26))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapped = mmap.mmap(file.fileno(), 0)
        mapped.madvise(mmap.MADV_RANDOM)
        for number in Training().steps(90):
            number != 50 or mapped[::4096]


# Memory: labelmodels 4 and NeMo RL PR 4227.


@case("memory grows.*in loss_keeps_its_graph", MEMORY)
def loss_keeps_its_graph():
    total = 0
    for _ in (training := Training()).steps(150):
        total = total + (training.layers[0].weight.repeat(4, 1) ** 2).mean()


@case("memory grows by ((9|10).... KiB|1.0 MiB)", MEMORY)
def a_cache_has_no_limit():
    cache = []
    for _ in Training().steps(150):
        cache.append(b"x" * 2**20)


@case("out of memory.*already held.*more than in its first steps", MEMORY)
def out_of_memory():
    kept = []
    for number in Training().steps(100):
        if number == 5:
            with open("/proc/self/statm") as sizes:
                size = int(sizes.read().split()[0]) * 4096
            resource.setrlimit(resource.RLIMIT_AS, (size + 1500 * 2**20,) * 2)
        if number >= 5:
            kept.append(torch.empty(100 * 2**20, dtype=torch.uint8))


# Settings: nerf-pytorch 42 and Lightning 12344.


@case("anomaly detection")
def anomaly_detection():
    torch.autograd.set_detect_anomaly(True)
    Training().run([None] * 60)


@case("CUDA_LAUNCH_BLOCKING")
def launch_blocking():
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    Training().run([None] * 60)


@case("tracemalloc")
def tracing_allocations():
    training = Training()
    tracemalloc.start(30)
    training.run([None] * 60)


# Ranks: pytorch 196968, horovod 2907, snowfall 152, traceml PR 165, and stragglers in Lin et al.


def misbehaving_at_step_20(misbehave):
    for number in Training(2).steps(40):
        if (number, dist.get_rank()) == (20, 1):
            misbehave()


@case("failed on rank 1: ValueError: bad sample.*in parse", ranks=2)
def a_rank_raises():
    def parse():
        raise ValueError("bad sample")

    misbehaving_at_step_20(parse)


@case("failed on rank 1: ValueError: bad sample", ranks=2)
def a_rank_raises_and_its_teardown_blocks():
    def parse():
        try:
            raise ValueError("bad sample")
        finally:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

    misbehaving_at_step_20(parse)


@case("Rank 1 died", ranks=2)
def a_rank_is_killed():
    misbehaving_at_step_20(lambda: os.kill(os.getpid(), signal.SIGKILL))


@case("stalled on rank 1.*in wait_for_lock", ranks=2)
def a_rank_hangs():
    def wait_for_lock():
        time.sleep(3)

    misbehaving_at_step_20(wait_for_lock)


@case("Rank 1.*out of batches", ranks=2)
def a_rank_runs_out_of_batches():
    Training(2).run(loader(40 - 20 * dist.get_rank()))


@case("for rank 1.*in data", STRAGGLER, ranks=2)
def a_rank_has_slow_storage():
    Training(2).run(loader(50, lambda _: 0.03 * dist.get_rank()))


@case("for rank 0.*in write_report", STRAGGLER, ranks=2)
def only_rank_0_logs():
    def write_report():
        time.sleep(0.02)

    for _ in Training(2).steps(60):
        dist.get_rank() or write_report()


@case("for rank 1.*in (forward|backward)", STRAGGLER, ranks=2)
def a_rank_has_larger_batches():
    Training(2).run([torch.ones(256 * (1 + 3 * dist.get_rank()), 256)] * 50)
