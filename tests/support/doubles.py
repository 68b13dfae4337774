"""Builds the simulated GPU and the double of CUPTI, once for each version of their sources."""

import fcntl
import functools
import hashlib
import subprocess
from pathlib import Path

import torch

from otelprof.runtime import probe
from support.jobs import ROOT

_HERE = Path(__file__).parent
_COMPILE = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread"]


def _built(name, command, *sources):
    digest = hashlib.sha256(
        repr((command, torch.__version__, [file.read_bytes() for file in sources])).encode()
    )
    library = ROOT / "build/doubles" / digest.hexdigest()[:16] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*probe.compiler(), *_COMPILE, *command, "-o", library], check=True)
            # NVML is opened by its own name, and Triton links with the short one.
            for link in ("libnvidia-ml.so.1", "libcuda.so") if name == "libcuda.so.1" else ():
                library.with_name(link).symlink_to(name)
    return library


def _simulator():
    sources, packages = sorted((ROOT / "tests/simgpu").iterdir()), Path(torch.__file__).parents[1]
    # NVIDIA's wheels lack the `crt` headers, which Triton's has.
    headers = [packages / each / "include" for each in ("nvidia/cu13", "triton/backends/nvidia")]
    # As one unit, the headers are read once.
    unit = [word for each in sources if each.suffix == ".cpp" for word in ("-include", each)]
    command = [
        *(f"-isystem{each}" for each in headers),
        *unit,
        "-xc++",
        "/dev/null",
        "-Wl,-soname,libcuda.so.1",
    ]
    return _built("libcuda.so.1", command, *sources)


def _cupti(defines):
    source = _HERE / "cupti_double.cpp"
    headers = [_HERE / "device_double.h", ROOT / "native/sources/cupti/abi.h"]
    # torch imports CUPTI's functions by version, and the version has the library's name.
    name = f"-Wl,-soname,libcupti.so.13,--version-script={_HERE / 'cupti.map'}"
    return _built("libcupti.so.13", [f"-I{ROOT / 'native'}", *defines, source, name], source, *headers)


@functools.cache
def variables(*defines, with_cupti=True):
    """For a job on the simulated GPU. The doubles are preloaded, or torch would load the real libraries."""
    simulator = _simulator()
    return {
        "LD_PRELOAD": f"{simulator} {_cupti(defines) if with_cupti else ''}",
        "LD_LIBRARY_PATH": simulator.parent,
        "TRITON_LIBCUDA_PATH": simulator.parent,
        "PYTHONPATH": f"{_HERE}:{_HERE.parent}",
    }
