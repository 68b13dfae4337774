"""A call of a diffusers pipeline is one step. Their base class has no `__call__`, so each is patched."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from otelprof.hooks.model_steps import as_step
from otelprof.hooks.patch import Target, patched, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("diffusers.pipelines.pipeline_utils", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, module: ModuleType) -> None:
    done: set[type] = set()

    def patch_class(pipeline_class: type) -> None:
        owner = next((each for each in pipeline_class.__mro__ if "__call__" in vars(each)), None)
        if owner is not None and owner not in done:
            done.add(owner)
            undo.enter_context(
                patched(owner, "__call__", as_step(target, "generate", scales_with_inputs=True))
            )

    def patch_own_class(pipeline: object, **_: Any) -> None:
        patch_class(type(pipeline))

    classes = [module.DiffusionPipeline]
    for each in classes:
        patch_class(each)
        classes += each.__subclasses__()
    # The constructor of each pipeline calls this.
    undo.enter_context(patched(module.DiffusionPipeline, "register_modules", patch_own_class))
