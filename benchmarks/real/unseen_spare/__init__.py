"""Ten more programs that played no part in tuning otelprof, for a second first try."""

from benchmarks.real.edits import CHANNELS_LAST, FUSED_OPTIMIZER, GROUP_BY_LENGTH, NO_VALIDATION, WORKERS
from benchmarks.real.program import Edit, Program

PROGRAMS = {
    "torchdiffeq": Program(
        "torchdiffeq_spiral",
        ("torchdiffeq",),
        (Edit("looser_tolerance", place=r"odeint|rk_common|_runge_kutta"),),
    ),
    "vector-quantize": Program(
        "vector_quantize", ("vector_quantize_pytorch",), (CHANNELS_LAST, FUSED_OPTIMIZER)
    ),
    "captum": Program(
        "captum_attribution", ("captum", "torchvision"), (Edit("freeze", ("freeze",)), CHANNELS_LAST)
    ),
    "tabnet": Program(
        "tabnet_classifier",
        ("pytorch_tabnet",),
        (
            Edit("no_ghost_batches", ("vectorize",), place=r"GBN|batch_norm"),
            Edit("no_importances", place=r"explain|importance"),
            FUSED_OPTIMIZER,
            WORKERS,
        ),
    ),
    "neuraloperator": Program(
        "fourier_operator",
        ("neuralop",),
        (Edit("torch_optimizer", ("fused_optimizer",), place=r"adamw\.py"),),
    ),
    "litgpt": Program(
        "litgpt_generate",
        ("litgpt",),
        (
            Edit("int8_weights", advice=r"(?i)quantiz", place=r"lm_head"),
            Edit("shorter_cache", place=r"KVCache|attention"),
        ),
    ),
    "zuko": Program("zuko_flow", ("zuko",), (FUSED_OPTIMIZER, NO_VALIDATION)),
    "speechbrain": Program("speechbrain_speakers", ("speechbrain",), (GROUP_BY_LENGTH, FUSED_OPTIMIZER)),
    "e3nn": Program(
        "e3nn_convolution",
        ("e3nn",),
        (
            Edit("keep_geometry", ("precompute",), place=r"geometry|spherical_harmonics|soft_one_hot"),
            FUSED_OPTIMIZER,
        ),
    ),
    "torchmetrics": Program(
        "torchmetrics_evaluation",
        ("torchmetrics",),
        (Edit("update_only", place=r"metric\.py"), CHANNELS_LAST),
    ),
}
