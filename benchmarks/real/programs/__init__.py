"""The programs on which otelprof was tuned. Each driver is run as a module."""

from benchmarks.real.edits import (
    BATCH,
    CHANNELS_LAST,
    DROPOUT_BY_RAND,
    FUSED_OPTIMIZER,
    GROUP_BY_LENGTH,
    NO_ATTENTION_DROPOUT,
    NO_CHECKPOINTING,
    NO_VALIDATION,
    PREPARE_ONCE,
    WORKERS,
)
from benchmarks.real.program import Edit, Program

_MORE_ENVIRONMENTS = Edit(
    "more_environments", ("more_environments",), advice=r"environments", place=r"collect_rollouts|rollout"
)

PROGRAMS = {
    "transformers-trainer": Program(
        "transformers_trainer",
        ("transformers", "accelerate", "datasets"),
        (GROUP_BY_LENGTH, NO_ATTENTION_DROPOUT, DROPOUT_BY_RAND),
    ),
    "transformers-generate": Program(
        "transformers_generate", ("transformers",), (BATCH, Edit("inference_mode", advice=r"inference_mode"))
    ),
    "trl-sft": Program("trl_sft", ("trl",), (GROUP_BY_LENGTH, NO_CHECKPOINTING)),
    "trl-dpo": Program("trl_dpo", ("trl",), (GROUP_BY_LENGTH, NO_CHECKPOINTING)),
    "trl-grpo": Program("trl_grpo", ("trl",), (BATCH, NO_CHECKPOINTING)),
    "peft-lora": Program(
        "peft_lora", ("peft",), (Edit("pad_to_longest", ("padding",)), DROPOUT_BY_RAND, NO_ATTENTION_DROPOUT)
    ),
    "whisper": Program(
        "whisper_decode", ("whisper",), (BATCH, Edit("attention_by_hand", place=r"attention"))
    ),
    "sentence-encode": Program("sentence_encode", ("sentence_transformers",), (GROUP_BY_LENGTH,)),
    "sentence-training": Program(
        "sentence_training",
        ("sentence_transformers",),
        (GROUP_BY_LENGTH, NO_ATTENTION_DROPOUT, DROPOUT_BY_RAND),
    ),
    "diffusers": Program("diffusers_pipeline", ("diffusers",), (CHANNELS_LAST, BATCH)),
    "diffusers-training": Program(
        "diffusers_training", ("diffusers", "accelerate"), (CHANNELS_LAST, FUSED_OPTIMIZER)
    ),
    "timm": Program("timm_resnet", ("timm",), (CHANNELS_LAST, FUSED_OPTIMIZER)),
    "torchvision": Program(
        "torchvision_loader",
        ("torchvision",),
        (Edit("crop_first", place=r"ColorJitter|_color\.py|adjust_hue"), WORKERS, CHANNELS_LAST),
        on_advice=(Edit("shrink_once", advice=PREPARE_ONCE),),
    ),
    "torchvision-detector": Program(
        "torchvision_detector",
        ("torchvision",),
        (Edit("threshold_first", place=r"nms|postprocess_detections"), CHANNELS_LAST),
        on_advice=(Edit("all_classes_at_once", ("vectorize",)),),
    ),
    "lightning": Program(
        "lightning_autoencoder",
        ("lightning", "torchvision"),
        (
            Edit("data_as_tensors", advice=PREPARE_ONCE, place=r"to_tensor|ToTensor|mnist\.py|fromarray"),
            Edit("no_progress_bar", place=r"tqdm|progress"),
            FUSED_OPTIMIZER,
            WORKERS,
        ),
    ),
    "sb3-ppo": Program(
        "sb3_ppo", ("stable_baselines3", "gymnasium"), (_MORE_ENVIRONMENTS, NO_VALIDATION, FUSED_OPTIMIZER)
    ),
    "sb3-dqn": Program("sb3_dqn", ("stable_baselines3", "gymnasium"), (_MORE_ENVIRONMENTS, FUSED_OPTIMIZER)),
    "geometric": Program(
        "geometric_gcn",
        ("torch_geometric",),
        (
            Edit("dropout_on_non_zeros", place=r"bernoulli|dropout"),
            Edit("cache_normalization", ("precompute",), place=r"gcn_norm"),
            DROPOUT_BY_RAND,
        ),
    ),
    "geometric-gin": Program(
        "geometric_gin",
        ("torch_geometric",),
        (
            Edit("collate_once", advice=PREPARE_ONCE, place=r"collate|from_data_list|separate"),
            FUSED_OPTIMIZER,
            WORKERS,
        ),
    ),
    "monai": Program(
        "monai_unet",
        ("monai",),
        (
            Edit(
                "cache_dataset",
                advice=PREPARE_ONCE,
                place=r"LoadImage|ScaleIntensity|rescale_array|image_reader",
            ),
            Edit("plain_tensors", place=r"meta_tensor|__torch_function__"),
            CHANNELS_LAST,
            WORKERS,
        ),
    ),
    "fastai": Program(
        "fastai_tabular",
        ("fastai",),
        (Edit("torch_optimizer", ("fused_optimizer",), place=r"optimizer\.py"), WORKERS),
    ),
    "skorch": Program("skorch_classifier", ("skorch",), (DROPOUT_BY_RAND, FUSED_OPTIMIZER, WORKERS)),
}
