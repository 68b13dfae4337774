"""Records the corpus's runs that need a real GPU: `cd tests && python -m corpus.record_on_gpu [NAME...]`.

They are named for the GPU, as in `h100-resnet` and `h100-resnet-kernels`.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus import neutral

_HERE = Path(__file__).resolve().parent
_PROGRAM = _HERE / "programs/gpu_models.py"
_ABOUT = {
    "transformer": "GPT-2 small trains in bfloat16 on 8 sequences of 1,024 tokens",
    "resnet": "ResNet-50 trains in bfloat16 on 128 images that are not channels-last",
    "launch-bound": "A perceptron of 16 tiny layers trains, so that the device waits for launches",
    "compiled": "Four wide feed-forward blocks are compiled in the first step, and train in bfloat16",
    "generate": "GPT-2 small generates 16 tokens for each of 4 prompts",
}


def _gpu_model():
    listed = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True)
    return re.search(r"GPU 0:.*?(\w*\d\w*)", listed)[1]


def record(name, gpu, with_kernels, run, scratch):
    """Replaces the folder `run`, but only once the job has ended well."""
    environment = {
        key: value
        for key, value in os.environ.items()
        if key == "OTELPROF_CACHE_DIR" or not key.startswith(("OTEL_", "OTELPROF"))
    }
    environment |= {
        "OTELPROF": "1",
        "OTELPROF_DIR": "out",
        "OTELPROF_RUN_ID": run.name,
        "OTELPROF_STRICT": "1",
        "OTELPROF_GPU": "auto" if with_kernels else "events",
        "OTEL_EXPORTER_PROMETHEUS_PORT": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
    }
    command = [sys.executable, _PROGRAM, name]
    output = subprocess.check_output(command, cwd=scratch, env=environment, text=True, timeout=90)
    files = [file for file in (scratch / "out" / run.name).iterdir() if file.suffix != ".jsonl"]
    neutral.copy(files, ready := scratch / run.name, scratch)
    about = f"{_ABOUT[name]}, on one {gpu} {'with kernels' if with_kernels else 'at the defaults'}."
    truth = {"about": about, **json.loads(output.splitlines()[-1])}
    (ready / "truth.json").write_text(json.dumps(truth, indent=2) + "\n")
    shutil.rmtree(run, ignore_errors=True)
    shutil.copytree(ready, run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(_ABOUT)}; default all")
    parser.add_argument("--keep", metavar="FOLDER", help="also copy the runs here as they are, with traces")
    arguments, failed = parser.parse_args(), []
    for unknown in set(arguments.names) - set(_ABOUT):
        parser.error(f"there is no job {unknown}: there are {', '.join(_ABOUT)}")
    gpu = _gpu_model()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        for name, with_kernels in itertools.product(arguments.names or _ABOUT, (False, True)):
            start, run = time.monotonic(), _HERE / f"runs/{gpu.lower()}-{name}{'-kernels' * with_kernels}"
            try:
                record(name, gpu, with_kernels, run, scratch)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                failed.append(run.name)
                print(f"{run.name}: failed, and its files are unchanged: {error}", flush=True)
            else:
                size = sum(file.stat().st_size for file in run.iterdir())
                print(f"{run.name}: {size // 1024} KiB in {time.monotonic() - start:.0f} s", flush=True)
        if arguments.keep:
            shutil.copytree(scratch / "out", arguments.keep, dirs_exist_ok=True)
    if failed:
        sys.exit(f"These runs failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
