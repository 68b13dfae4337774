"""Ten programs that played no part in tuning otelprof. Their edits were declared before it ran on them."""

from benchmarks.real.edits import CHANNELS_LAST, FUSED_OPTIMIZER, NO_VALIDATION, PREPARE_ONCE, WORKERS
from benchmarks.real.program import Edit, Label, Program

PROGRAMS = {
    "torchrl": Program(
        "torchrl_ppo",
        ("torchrl", "gymnasium"),
        (
            Edit(
                "more_environments",
                ("more_environments",),
                advice=r"environments",
                place=r"[Cc]ollector|rollout",
            ),
            FUSED_OPTIMIZER,
            NO_VALIDATION,
        ),
    ),
    "kornia": Program(
        "kornia_augmentation",
        ("kornia",),
        (Edit("crop_first", place=r"ColorJiggle|hsv|adjust\.py|adjust_"), CHANNELS_LAST, FUSED_OPTIMIZER),
    ),
    "gpytorch": Program(
        "gpytorch_regression",
        ("gpytorch",),
        (Edit("conjugate_gradients", place=r"(?i)cholesky|solve_triangular"), NO_VALIDATION),
    ),
    "pyro": Program("pyro_vae", ("pyro",), (FUSED_OPTIMIZER, NO_VALIDATION)),
    "opacus": Program(
        "opacus_private",
        ("opacus",),
        (Edit("ghost_clipping", place=r"grad_sample|clip_and_accumulate|embedding\.py"), FUSED_OPTIMIZER),
        labels=(
            Label(r"^hot_code/", "useless", "the line clips each sample's gradient, which privacy needs"),
            Label(r"^slow_steps/(?!cpu)", "useless", "those steps were slow, but no edit follows from it"),
        ),
    ),
    "ignite": Program(
        "ignite_mnist",
        ("ignite", "torchvision"),
        (
            Edit(
                "data_as_tensors",
                advice=PREPARE_ONCE,
                place=r"to_tensor|ToTensor|[Nn]ormalize|mnist\.py|fromarray",
            ),
            Edit("evaluate_less", advice=r"(?i)evaluate", place=r"(?i)evaluat"),
            CHANNELS_LAST,
            WORKERS,
        ),
    ),
    "segmentation": Program(
        "segmentation_unet", ("segmentation_models_pytorch",), (CHANNELS_LAST, FUSED_OPTIMIZER)
    ),
    "metric-learning": Program(
        "metric_learning",
        ("pytorch_metric_learning",),
        (Edit("hardest_triplets", place=r"(?i)triplet|miner"), FUSED_OPTIMIZER),
    ),
    "snntorch": Program(
        "snntorch_spikes",
        ("snntorch",),
        (
            Edit("hoist_first_layer", ("precompute",), place=r"Network\.hidden\b|\b784\b"),
            Edit("one_loss", ("vectorize", "unbind"), place=r"cross_entropy|select_backward"),
            FUSED_OPTIMIZER,
        ),
    ),
    "x-transformers": Program(
        "x_transformers_decoder",
        ("x_transformers",),
        (Edit("flash_attention", ("fused_attention",), place=r"attend\.py|Attend"), FUSED_OPTIMIZER),
    ),
}
