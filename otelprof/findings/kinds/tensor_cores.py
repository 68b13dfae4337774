"""`tensor_cores`: matrix products and convolutions run on the device's general cores."""

import re
from collections.abc import Iterator

from otelprof.model.finding import Found
from otelprof.model.rows import total
from otelprof.model.run import Process
from otelprof.model.totals import Longest

# Only kernels whose names say so count. Maxwell's kernels run on devices that have no tensor cores.
_WITHOUT = re.compile(r"(?!maxwell).*(sgemm|scudnn|hgemm|_simt_|_ffma)")
_LEAST_SHARE = 0.15


def find(process: Process) -> Iterator[Found]:
    kernels = total(
        {
            name: kernel.gpu_ns
            for name, kernel in each.kernels.items()
            if not name.startswith(("nccl", "rccl"))
        }
        for each in process.steps.values()
    )
    slow = {name: time for name, time in kernels.items() if _WITHOUT.match(name)}
    observed = sum(each.observed_ns for each in process.devices.values())
    if observed and slow and (share := sum(slow.values()) / sum(kernels.values())) >= _LEAST_SHARE:
        top = next(iter(slow))
        runs = (each for device in process.devices.values() if device.waits for each in device.waits.kernels)
        yield Found(
            kind="tensor_cores",
            title=f"Matrix products and convolutions that miss the tensor cores take {share:.0%} of the "
            f"GPU's compute time, most of it in {top}.",
            advice="Use torch.autocast with bfloat16 or float16, and sizes that are multiples of 8. "
            'From Ampere on, torch.set_float32_matmul_precision("high") does it for float32.',
            share=min(sum(slow.values()) / observed, 1),
            place="kernels",
            blamed=top,
        ).shown_by(next((each.longest for each in runs if each.name == top), Longest()))
