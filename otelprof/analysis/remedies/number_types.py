"""Number types that are slow on the job's device."""

from collections.abc import Iterator

from otelprof.analysis.claims.candidate import PRECISION
from otelprof.analysis.remedies.remedy import NUMERICS, Remedy, Saving, down_to
from otelprof.analysis.remedies.step_cost import EFFICIENCY, StepCost

# With instructions of its own, a narrow type is no slower than float32.
_LEAST_SLOWDOWN = 2


def narrow_on_cpu(step: StepCost) -> Iterator[Remedy]:
    products = [call for call in step.calls if call.is_product and call.width == 16 and not step.is_on_device]
    wide = [max(step.compute_ns(call, 32), 2 * step.memory_ns(call)) for call in products]
    if sum(call.work for call in products) > _LEAST_SLOWDOWN * sum(wide):
        name = "bfloat16" if "BFloat16" in max(products, key=lambda call: call.work).row.dtypes else "float16"
        yield Remedy(
            "float32",
            f"multiply matrices in {name}{{at}}, which this CPU does far more slowly than float32",
            "Use float32 on this CPU: switch autocast off, or call float() on the model. This changes the "
            "numerics, and needs more memory.",
            [Saving(call, down_to(call, time)) for call, time in zip(products, wide, strict=True)],
        )


def float64(step: StepCost) -> Iterator[Remedy]:
    if calls := [call for call in step.calls if call.width == 64]:
        # Most GPUs have few units for float64.
        slow = {call for call in calls if call.is_product and step.has_kernels}
        yield Remedy(
            "float32",
            "compute in float64, mostly{at}",
            "Unless that precision is needed, use float32. NumPy's arrays are float64, so call float() on "
            f"tensors that come from them. {NUMERICS}",
            [
                Saving(call, max(down_to(call, step.compute_ns(call, 32) / EFFICIENCY) * (call in slow), 0.5))
                for call in calls
            ],
        )


def mixed_precision(step: StepCost) -> Iterator[Remedy]:
    products = [call for call in step.calls if call.is_product and step.is_on_device]
    wide = [call for call in products if call.width == 32]
    # A job that has autocast on keeps some products in float32 on purpose.
    if 2 * sum(call.flops for call in wide) <= sum(call.flops for call in products):
        return
    savings = []
    for call in wide:
        narrow = max(step.compute_ns(call, 16), step.memory_ns(call) / 2)
        # Without kernel times, only the ratio of the two floors is known.
        scale = 1 / EFFICIENCY if step.has_kernels else call.work / step.floor_of(call)
        # Each product then launches a cast or two.
        savings.append(Saving(call, min(down_to(call, narrow * scale), 0.85), -1))
    yield Remedy(
        "mixed_precision",
        "multiply matrices in float32, mostly{at}",
        'Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16), or float16 with a '
        f"GradScaler before Ampere. {NUMERICS}",
        savings,
        part=PRECISION,
    )
