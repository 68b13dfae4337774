"""`generate` of transformers: one step, with its prefill, its decoding and its tokens.

Tokens are counted from shapes, so that no device is waited for. The counts include a batch's padding.
"""

import contextlib
import functools
import threading
from types import ModuleType
from typing import Any

import torch

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.model_steps import LibraryStep
from otelprof.hooks.patch import Around, Target, patched, when_imported


class _Generation:
    """`step` is 0 within training, where a generation has no phases of its own."""

    def __init__(self, step: int, is_timed: bool) -> None:
        self._step = step
        # The loop asks whether to go on before each forward pass, and once more at its end.
        self._questions = 0
        self._phase = ""
        self._switch_to("prefill" if is_timed and step else "")

    def _switch_to(self, phase: str) -> None:
        if self._phase:
            _native.end_phase(self._phase)
        self._phase = phase
        if phase:
            _native.begin_phase(phase)

    def note_question(self) -> None:
        self._questions += 1
        if self._questions == 2 and self._step:
            _native.note_first_token(self._step)
            self._switch_to("decode")

    def end(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
        self._switch_to("")
        sequences: Any = getattr(result, "sequences", result)
        if not _is_tokens(sequences):
            return
        with log.contained("counting tokens"), torch._C.DisableTorchFunction():
            given, repeated = _prompt(model, args, kwargs)
            batch, length = sequences.shape
            output = batch * max(length - repeated, 0)
            _native.note_tokens(self._step, given, output, batch, max(self._questions - 2, 0))
            # Only the engine knows whether a generation within training is a rollout or an evaluation.
            if self._step:
                _native.count_work("input_tokens", given, True)
                _native.count_work("output_tokens", output, True)


class _ThisThread(threading.local):
    # Innermost last. An assistant's generation is `None`, since it is part of the main one.
    generations: tuple[_Generation | None, ...] = ()


_this_thread = _ThisThread()


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("transformers.generation.utils", undo, functools.partial(_patch, undo, target))


def _patch(undo: contextlib.ExitStack, target: Target, module: ModuleType) -> None:
    is_timed = False
    with log.contained("timing tokens"):
        undo.enter_context(patched(module.GenerationMixin, "_has_unfinished_sequences", _note_question))
        is_timed = True
    as_step = functools.partial(_generate_as_step, target, is_timed)
    undo.enter_context(patched(module.GenerationMixin, "generate", as_step))


def _note_question(*_: object, **__: object) -> None:
    if (inside := _this_thread.generations) and inside[-1]:
        inside[-1].note_question()


def _generate_as_step(target: Target, is_timed: bool, model: object, /, *args: Any, **kwargs: Any) -> Around:
    outer, result = _this_thread.generations, None
    with LibraryStep(target, "generate", model) as step:
        generation = (
            _Generation(step.id, is_timed) if (step.id or step.is_part_of_training) and not outer else None
        )
        try:
            _native.library_counts_tokens(True)
            _this_thread.generations = (*outer, generation)
            result, step.error = yield
        finally:
            _this_thread.generations = outer
            _native.library_counts_tokens(bool(outer))
            if generation:
                generation.end(model, args, kwargs, result)


def _is_tokens(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and not value.dtype.is_floating_point


def _prompt(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """Its tokens, and how many places it takes at the start of each result."""
    ids = next(filter(_is_tokens, (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))), None)
    embedded = kwargs.get("inputs_embeds")
    given = embedded if embedded is not None else ids
    tokens = given.shape[:2].numel() if given is not None else 0
    if model.config.is_encoder_decoder:
        ids = kwargs.get("decoder_input_ids")
    elif ids is None and embedded is not None:
        return tokens, 0
    # With no prompt, a result begins with one start token.
    return tokens, ids.shape[1] if ids is not None else 1
