"""The lines at which the user built the loader, the optimizer and the trainer. Advice names them."""

import collections
import contextlib
import functools
import sys
import weakref
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from otelprof.core import identity
from otelprof.core.identity import Built
from otelprof.hooks import callers
from otelprof.hooks.patch import Around, Target, patched, when_imported

# By module, the base class of a framework's trainers and the framework's name.
TRAINERS = {
    "transformers.trainer": ("Trainer", "transformers"),
    "lightning.pytorch": ("Trainer", "lightning"),
    "pytorch_lightning": ("Trainer", "lightning"),
    "stable_baselines3.common.base_class": ("BaseAlgorithm", "stable_baselines3"),
    "skorch.net": ("NeuralNet", "skorch"),
}
# Earlier releases of transformers have these arguments under other names.
_RENAMED_ARGUMENTS = ("activation_checkpointing", "train_sampling_strategy")
_MAX_LOADERS = 64
_MAX_NESTED_SUBSETS = 8


def install(undo: contextlib.ExitStack, target: Target) -> None:
    builds = _Builds(target)
    undo.enter_context(patched(DataLoader, "__init__", builds.follow_loader))
    undo.enter_context(patched(DataLoader, "__iter__", builds.note_epoch))
    undo.enter_context(patched(torch.optim.Optimizer, "__init__", builds.follow_optimizer))

    def patch(name: str, framework: str, module: ModuleType) -> None:
        hook = functools.partial(builds.note_trainer, framework)
        undo.enter_context(patched(getattr(module, name), "__init__", hook))

    for module, (name, framework) in TRAINERS.items():
        when_imported(module, undo, functools.partial(patch, name, framework))


def _inner_dataset(loader: object) -> object:
    dataset = vars(loader).get("dataset")
    for _ in range(_MAX_NESTED_SUBSETS):
        is_shard = type(dataset).__name__ == "IterableDatasetShard"
        if issubclass(type(dataset), Subset) or is_shard:
            dataset = vars(dataset).get("dataset")
    return dataset


class _Builds:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._noted: dict[str, Built] = {}
        self._loaders: collections.deque[tuple[weakref.ref[Any], Built]] = collections.deque(
            maxlen=_MAX_LOADERS
        )
        # When the noted loader began its first epoch: whether gradients were on, and the step's number.
        self._first_epoch: tuple[bool, int] | None = None

    def note_trainer(self, framework: str, trainer: object, /, *_: object, **__: object) -> None:
        site, _packages = self._find_builder(trainer)
        built = Built(site=site, library=framework, class_name=type(trainer).__name__)
        if framework == "transformers":
            known = sys.modules["transformers.training_args"].TrainingArguments.__dataclass_fields__
            built["missing_arguments"] = [name for name in _RENAMED_ARGUMENTS if name not in known]
        self._note(trainer=built)

    def follow_optimizer(self, optimizer: Any, /, *_: object, **__: object) -> Around:
        _result, error = yield
        if error is None and type(defaults := vars(optimizer).get("defaults")) is dict:
            built = self._describe(optimizer)
            built["is_torchs"] = callers.package_of(type(optimizer).__module__) == "torch"
            built["accepts_fused"] = built["is_torchs"] and "fused" in defaults
            built["is_fused"] = defaults.get("fused") is True
            self._note(optimizer=built)

    def follow_loader(self, loader: Any, /, *_: object, **__: object) -> Around:
        _result, error = yield
        if error is not None:
            return
        built = self._describe(loader)
        if built["library"]:
            # accelerate and Lightning replace the user's loader by a copy, which takes over its options.
            dataset = _inner_dataset(loader)
            for reference, earlier in list(self._loaders):
                original = reference()
                if original is not None and not earlier["library"] and _inner_dataset(original) is dataset:
                    built = earlier
        self._loaders.append((weakref.ref(loader), built))

    def note_epoch(self, loader: Any, /, *_: object, **__: object) -> None:
        """The training loader is the first that is read with gradients on and that steps follow."""
        built = next((built for reference, built in list(self._loaders) if reference() is loader), None)
        if built is None:
            return
        has_gradients, step = torch.is_grad_enabled(), self._target.engine.completed_steps() or 0
        if self._first_epoch is not None:
            had_gradients, first_step = self._first_epoch
            if had_gradients > has_gradients or (had_gradients == has_gradients and step != first_step):
                return
        self._first_epoch = has_gradients, step
        self._note(loader=built, dataset=_describe_dataset(self._target, _inner_dataset(loader)))

    def _find_builder(self, instance: object) -> tuple[identity.SiteFields, list[str]]:
        constructors = (vars(base).get("__init__") for base in type(instance).__mro__)
        return callers.find(self._target, {getattr(method, "__code__", None) for method in constructors})

    def _describe(self, instance: object) -> Built:
        site, packages = self._find_builder(instance)
        library = packages[-1] if packages else ""
        trainer = self._noted.get("trainer")
        # The caller is then `fit()` or the like, whose line has nothing to edit.
        if trainer is not None and trainer["library"] in packages:
            site, library = trainer["site"], trainer["library"]
        return Built(site=site, library=library, class_name=type(instance).__name__)

    def _note(self, **built: Built) -> None:
        if any(self._noted.get(role) != entry for role, entry in built.items()):
            self._noted = self._noted | built
            self._target.note(built=self._noted)


def _describe_dataset(target: Target, dataset: object) -> Built:
    """Its site is the method that makes a sample."""
    kind = type(dataset)
    is_iterable = issubclass(kind, torch.utils.data.IterableDataset)
    code = getattr(getattr(kind, "__iter__" if is_iterable else "__getitem__", None), "__code__", None)
    site, owner = callers.NO_SITE, kind
    if isinstance(code, CodeType):
        site = callers.site_of(code, code.co_firstlineno)
        owner = next((base for base in kind.__mro__ if code.co_name in vars(base)), kind)
        if target.interpreter.is_users(code.co_filename):
            return Built(site=site, library="", class_name=kind.__name__)
    return Built(site=site, library=callers.package_of(owner.__module__), class_name=kind.__name__)
