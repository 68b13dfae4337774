"""The runs of the corpus, and what is true of each from the way its job is built."""

from dataclasses import dataclass, field

from benchmarks.real import programs
from benchmarks.real.program import about


@dataclass(frozen=True)
class Plan:
    # A module of `package`, and its arguments.
    program: str
    about: str
    findings: list[dict] = field(default_factory=list)
    # Kinds of `_FAULTS` that would be a fair reading of this job, though they are not required.
    allowed: tuple[str, ...] = ()
    # Kinds outside `_FAULTS` that would be false too.
    also_absent: tuple[str, ...] = ()
    # The modules without which the run is skipped.
    needs: tuple[str, ...] = ()
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    is_simulated: bool = False
    # Whether every rank ends with an exception.
    fails: bool = False
    # Whether the trace files are kept. Their traces are then cut to a few spans.
    traces: bool = False
    # Steps that the job takes where its stopwatch cannot see them.
    untimed_steps: int = 0
    # Whether the stopwatch's steps are the ones that otelprof should find.
    checks_steps: bool = True
    package: str = "corpus.programs"

    @property
    def absent(self):
        possible = {*self.allowed, *(finding["kind"] for finding in self.findings)}
        return [kind for kind in (*_FAULTS, *self.also_absent) if kind not in possible]


# A job has none of these unless it is built to. `host`, `slow_steps` and `slow_network` are not among them,
# because a busy machine can make them true of any job. Nor is `waste`, which most jobs have some of.
_FAULTS = (
    "failed",
    "died",
    "stalled",
    "mismatch",
    "restarts",
    "regression",
    "drift",
    "periodic",
    "input_bound",
    "hot_code",
    "late_rank",
    "imbalance",
    "memory_growth",
    "compile",
    "setting",
)

_PADDING, _INPUT_BOUND = {"kind": "waste", "subject": "padding"}, {"kind": "input_bound"}
_BATCH = {"kind": "waste", "subject": "larger_batch"}
_ENVIRONMENTS = {"kind": "waste", "subject": "more_environments"}
# What must be found in a real program. The benchmark's trials show that each of these costs much.
_FINDINGS_OF_REAL = {
    "transformers-trainer": [_PADDING],
    "trl-sft": [_PADDING],
    "peft-lora": [_PADDING],
    "torchvision": [_INPUT_BOUND],
    "lightning": [_INPUT_BOUND],
    "geometric": [{"kind": "slow_op", "subject": "aten::bernoulli_", "function": "forward"}],
    "transformers-generate": [_BATCH],
    "whisper": [_BATCH],
    "sb3-ppo": [_ENVIRONMENTS],
    "sb3-dqn": [_ENVIRONMENTS],
}
# These alternate between kinds of work by design.
_CYCLING = ("sb3-ppo", "sb3-dqn")


def _real(name, program):
    module = f"{programs.__name__}.{program.driver}"
    return Plan(
        program.driver,
        about(module),
        _FINDINGS_OF_REAL.get(name, []),
        # A small model leaves much of a step to its library's Python and to its loader.
        allowed=("hot_code", "input_bound", *(["periodic"] if name in _CYCLING else [])),
        needs=program.needs,
        variables={"REAL_LENGTH": "0.6", "TOKENIZERS_PARALLELISM": "false"},
        # SSDlite's constructor calls its backbone once, to learn the shapes.
        untimed_steps=1 if name == "torchvision-detector" else 0,
        # Whisper's stopwatch times whole clips, and otelprof finds the calls of its encoder and decoder.
        checks_steps=name != "whisper",
        package=programs.__name__,
    )


REAL = {name: _real(name, program) for name, program in programs.PROGRAMS.items()}

_ONE_PROCESS = {
    "healthy": Plan("catalogue steady", "Every step does the same work."),
    "healthy-varied-sizes": Plan("catalogue varied_sizes", "The size of each batch is drawn at random."),
    "healthy-evaluation": Plan(
        "catalogue evaluation_and_checkpoints", "A short evaluation and a checkpoint follow every 80 steps."
    ),
    "regression": Plan(
        "slow_then_slower",
        "Step 20 blocks for 0.4 s, and every step from 100 on sleeps for 8 ms.",
        [
            {"kind": "regression", "first_step": 100, "function": "track_average"},
            {"kind": "slow_steps", "first_step": 20, "function": "fetch_config"},
        ],
        allowed=("hot_code",),
    ),
    "drift": Plan(
        "catalogue hooks_pile_up",
        "Each step adds a forward hook that sleeps for 0.1 ms.",
        [{"kind": "drift", "function": "watch"}],
    ),
    "periodic": Plan(
        "catalogue logging_every_few_steps",
        "Every fifth step sleeps for 0.1 s.",
        [{"kind": "periodic", "function": "log_histograms"}],
        allowed=("hot_code",),
    ),
    "slow-step": Plan(
        "catalogue one_slow_sample",
        "The sample of step 60 takes 0.8 s to load.",
        [{"kind": "slow_steps", "subject": "data", "first_step": 60}],
        traces=True,
    ),
    "input-bound": Plan(
        "catalogue too_few_workers",
        "The only worker of a DataLoader sleeps for 40 ms for each batch.",
        [{"kind": "input_bound"}],
    ),
    "hot-code": Plan(
        "catalogue pure_python_in_each_step",
        "Each step runs a long loop in pure Python.",
        [{"kind": "hot_code", "function": "tokenize"}],
    ),
    "host-contention": Plan(
        "catalogue crowded_host",
        "The job shares one core with two busy processes.",
        [{"kind": "host", "subject": "core"}],
    ),
    "memory-growth": Plan(
        "catalogue a_cache_has_no_limit",
        "Each step adds 1 MiB to a list that is never emptied.",
        [{"kind": "memory_growth"}],
        allowed=("hot_code",),
    ),
    "recompiles": Plan(
        "recompiles",
        "A compiled model gets a new batch size every 20 steps, and is recompiled five times.",
        [{"kind": "compile", "subject": "recompiles"}],
        allowed=("periodic",),
    ),
    "waste-attention": Plan(
        "catalogue causal_attention_by_hand",
        "The model computes causal attention by hand.",
        [{"kind": "waste", "subject": "fused_attention", "function": "attend"}],
    ),
    "waste-optimizer": Plan(
        "catalogue adamw_on_wide_layers",
        "An AdamW that is not fused updates wide layers after each tiny batch.",
        [{"kind": "waste", "subject": "fused_optimizer"}],
    ),
    "waste-loop": Plan(
        "catalogue loop_over_samples",
        "The model is called once for each of a batch's 128 samples.",
        [{"kind": "waste", "subject": "vectorize"}],
    ),
    "out-of-memory": Plan(
        "catalogue out_of_memory",
        "From step 5 on, each step keeps 100 MiB more, until the address space reaches its limit.",
        [{"kind": "failed"}],
        allowed=("memory_growth",),
        fails=True,
    ),
    "server": Plan(
        "server",
        "A server marks the requests of four clients as steps, and one request blocks for 0.6 s.",
        [{"kind": "slow_steps", "function": "refill_cache"}],
        # Each request spends most of its time reading its features.
        allowed=("input_bound", "hot_code"),
    ),
}

_RANKS = {
    "ranks-healthy": Plan("ranks even 80", "Two ranks do the same work under DDP.", ranks=2),
    "ranks-late": Plan(
        "catalogue only_rank_0_logs",
        "Rank 0 of two sleeps for 20 ms in every step.",
        [{"kind": "late_rank", "ranks": [0], "function": "write_report"}],
        allowed=("hot_code",),
        ranks=2,
    ),
    "ranks-becomes-late": Plan(
        "ranks late_from_step_60 135",
        "Rank 2 of three sleeps for 20 ms in every step from 60 on.",
        [{"kind": "late_rank", "ranks": [2], "first_step": 60, "function": "verify_shard"}],
        allowed=("hot_code", "regression"),
        ranks=3,
    ),
    "ranks-take-turns": Plan(
        "ranks long_batches_in_turn 60",
        "Three ranks take turns to get a batch that needs 20 ms more than the others'.",
        [{"kind": "imbalance", "subject": "inputs"}],
        ranks=3,
    ),
    "ranks-failure": Plan(
        "catalogue a_rank_raises",
        "Rank 1 of two raises a ValueError in step 20, and rank 0 then fails in a collective.",
        [{"kind": "failed", "ranks": [1], "first_step": 20, "function": "parse"}],
        ranks=2,
        fails=True,
        traces=True,
    ),
}

_LATE_ON_A_GPU = [{"kind": "late_rank", "ranks": [1], "function": "augment"}]
_SIMULATED = {
    "sim-device-bound": Plan(
        "simulated device_bound",
        "The simulated GPU is busy for nearly all of each step.",
        also_absent=("gpu_idle",),
        is_simulated=True,
    ),
    "sim-host-bound": Plan(
        "simulated launch_bound",
        "The simulated GPU finishes each kernel long before the host launches the next.",
        [{"kind": "gpu_idle"}],
        is_simulated=True,
    ),
    "sim-kernels": Plan(
        "simulated starved",
        "The simulated GPU idles while the host sleeps for 30 ms in each step, and kernels are recorded.",
        [{"kind": "gpu_idle", "function": "augment"}],
        allowed=("hot_code",),
        variables={"OTELPROF_GPU": "auto"},
        is_simulated=True,
    ),
    "sim-late-rank": Plan(
        "simulated waits_on_the_device",
        "Rank 1 of two sleeps for 30 ms in each step, and rank 0's simulated GPU waits in NCCL's kernel.",
        _LATE_ON_A_GPU,
        allowed=("hot_code",),
        ranks=2,
        variables={"OTELPROF_LEVEL": "ops"},
        is_simulated=True,
    ),
    "sim-late-rank-idle": Plan(
        "simulated waits_on_the_host",
        "Rank 1 of two sleeps for 30 ms in each step, and rank 0's simulated GPU idles as its host waits.",
        _LATE_ON_A_GPU,
        allowed=("hot_code",),
        ranks=2,
        variables={"OTELPROF_LEVEL": "ops"},
        is_simulated=True,
    ),
}

PLANS = REAL | _ONE_PROCESS | _RANKS | _SIMULATED
