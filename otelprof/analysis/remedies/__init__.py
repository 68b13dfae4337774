"""Known changes that save work. Each is a function that looks for its evidence in a usual step."""

from otelprof.analysis.remedies import (
    batching,
    loops,
    needless,
    number_types,
    slow_op,
    tokens,
    traffic,
    updates,
)

# An earlier one keeps the time that a later one would also save, so the most specific come first.
REMEDIES = (
    tokens.no_cache,
    updates.gradient_sync,
    needless.unused_gradients,
    number_types.cast_weights,
    number_types.narrow_on_cpu,
    number_types.float64,
    tokens.padding,
    updates.sparse_gradients,
    updates.fused_optimizer,
    updates.zeroed_gradients,
    needless.recomputation,
    needless.validation,
    batching.single_samples,
    loops.growing_tensor,
    loops.indexing,
    loops.tiny_ops,
    traffic.attention,
    traffic.one_hot,
    traffic.broadcast,
    needless.constants,
    traffic.copies,
    traffic.channels_last,
    number_types.mixed_precision,
    number_types.bfloat16_on_cpu,
    traffic.elementwise_chain,
    slow_op.far_above_floor,
)
