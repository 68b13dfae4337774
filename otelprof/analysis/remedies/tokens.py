"""Tokens that need not be computed: padding, and those that have been computed before."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator

from otelprof.analysis.remedies.calls import Call
from otelprof.analysis.remedies.remedy import (
    Remedy,
    uses_transformers,
    with_fewer_tokens,
    with_trainers_option,
)
from otelprof.analysis.remedies.step_cost import StepCost

# Samples of different lengths always leave some.
_LEAST_PADDING = 1 / 4
_LEAST_TOKENS = 4
_MODEL_PHASES = ("forward", "backward", "no_grad", "prefill", "decode", "other")


def _lookups(step: StepCost) -> list[Call]:
    """Of a batch of tokens."""
    found = (call for call in step.calls if call.row.op == "aten::embedding" and len(call.shapes) == 2)
    return [call for call in found if len(call.shapes[1]) == 2]


def padding(step: StepCost) -> Iterator[Remedy]:
    counts, lookups = step.usual.padding, _lookups(step)
    if (
        not (counts and counts.positions and lookups)
        or (share := 1 - counts.tokens / counts.positions) < _LEAST_PADDING
    ):
        return
    trimmed = 1 - counts.trimmed / counts.positions
    if trimmed > share / 2:
        advice, saved, change = "Pad each batch only to its longest sample", trimmed, ""
        advice += ', with padding="longest" or DataCollatorWithPadding.' if uses_transformers(step) else "."
    else:
        advice = "Put samples of like length in one batch, or pack them."
        saved, change = share, "group_by_length"
    # A language model's head leaves out the last position, which predicts nothing.
    sizes = {
        rows * length
        for batch, positions in (call.shapes[1] for call in lookups)
        for length in (positions, positions - 1)
        for rows in (1, batch)
    }
    calls = [
        call
        for call in step.calls
        if call.row.phase in _MODEL_PHASES and any(sizes.intersection(shape) for shape in call.shapes)
    ]
    # Attention sets each position against every other.
    lengths = {call.shapes[1][1] for call in lookups}
    squares = {(length, length) for length in lengths}

    def is_quadratic(call: Call) -> bool:
        has_scores = any(shape[-2:] in squares for shape in call.shapes if shape[2:])
        return has_scores or "scaled_dot_product" in call.row.op

    quadratic, linear = filter(is_quadratic, calls), itertools.filterfalse(is_quadratic, calls)
    remedy = Remedy(
        "padding",
        f"compute {share:.0%} of their tokens{{at}} only for padding",
        advice,
        with_fewer_tokens(step, linear, saved) + with_fewer_tokens(step, quadratic, 1 - (1 - saved) ** 2),
        lookups[0].at_users_line(),
    )
    caveat = "Shapes then vary, which torch.compile and CUDA graphs must allow for."
    yield with_trainers_option(remedy, step, change, caveat)


def no_cache(step: StepCost) -> Iterator[Remedy]:
    if step.backward_passes or not (lookups := _lookups(step)) or not _predicts_tokens(step, lookups):
        return
    does = "run the model{at} on all the tokens so far for each new one"
    advice = (
        "Keep the keys and values of earlier tokens, and give the model only the new one"
        + (", with use_cache=True." if uses_transformers(step) else ".")
        + " The cache needs more memory."
    )
    latest = {row.shapes for row in step.latest_ops if row.op == "aten::embedding"}
    lengths = sorted({call.shapes[1][1] for call in lookups if call.row.shapes in latest} - {1})
    grows = sum(b - a == 1 for a, b in itertools.pairwise(lengths)) >= max(_LEAST_TOKENS, len(lengths) / 2)
    if lengths and (grows or _grows_from_step_to_step(step)):
        later = (call for call in step.calls if call.row.phase != "prefill")
        saved = 1 - 1 / statistics.mean(lengths)
        yield Remedy(
            "kv_cache", does, advice, with_fewer_tokens(step, later, saved), lookups[0].at_users_line()
        )


def _predicts_tokens(step: StepCost, lookups: list[Call]) -> bool:
    """A product gives a score to each token of the vocabulary. An encoder has none, and no cache either."""
    vocabulary = max(call.shapes[0][0] for call in lookups)
    return any(call.is_product and call.shapes and call.shapes[-1][-1] == vocabulary for call in step.calls)


def _grows_from_step_to_step(step: StepCost) -> bool:
    """In a loop of the user's, each call of the model is a step, with one more token than the last."""
    rows = [row for row in step.recent if not row.outcome]
    rises = Counter(b.elements - a.elements for a, b in itertools.pairwise(rows))
    (rise, count), *_ = rises.most_common(1) or [(0, 0)]
    return rise > 0 and count >= max(2 * _LEAST_TOKENS, 0.7 * len(rows))
