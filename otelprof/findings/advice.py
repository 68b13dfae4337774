"""Advice that depends on what the job already does."""

from otelprof.model.stored import Process

_COMPILED_NAMES = ("triton_", "Torch-Compiled Region", "CompiledFunction")


def on_data(process: Process) -> str:
    workers = process.loader_workers
    if workers is None and process.loader_has_workers:
        return "The DataLoader's workers do not keep up. Make samples cheaper to load, or find the slow ones."
    if workers is None and process.loader_has_workers is None:
        return "Load the next batch while this one trains, as a DataLoader with workers does."
    if not workers:
        return "The DataLoader has no workers: give it some with num_workers."
    if workers >= process.cores > 0:
        return (
            "The DataLoader has a worker for each core already. Make samples cheaper to load, or add cores."
        )
    return f"Raise the DataLoader's num_workers from {workers}, or make samples cheaper to load."


def on_launches(process: Process, device: str) -> str:
    steps = process.steps.values()
    names = (name for each in steps for name in (*each.ops, *each.kernels))
    is_compiled = process.compilations > 0 or any(name.startswith(_COMPILED_NAMES) for name in names)
    graphs = 'CUDA graphs (mode="reduce-overhead")' if is_compiled else "CUDA graphs"
    remedies = {
        "torch.compile": not is_compiled,
        graphs: device.startswith("cuda") and not any(each.phases_ns.get("graph") for each in steps),
        "a fused optimizer": any(each.phases_ns.get("optimizer") for each in steps)
        and not any(name.startswith("aten::_fused_") for each in steps for name in each.ops),
    }
    fitting = ", ".join(remedy for remedy, fits in remedies.items() if fits)
    return f"Launch fewer and larger kernels: use {fitting + ' or ' if fitting else ''}a larger batch."


def to_see_lines(process: Process) -> str:
    """Only a trace file does not say which torch wrote it."""
    how = "run `otelprof capture PID`" if process.torch_version else "record again with with_stack=True"
    return f"To see the line, {how}."
