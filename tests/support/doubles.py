"""Builds the doubles, once for each version of their sources."""

import fcntl
import functools
import hashlib
import subprocess
from pathlib import Path

import torch

from otelprof.sources import probe
from support.jobs import ROOT

_HERE = Path(__file__).parent


def _built(name, command, *sources):
    digest = hashlib.sha256(
        repr((command, torch.__version__, [file.read_bytes() for file in sources])).encode()
    )
    library = ROOT / "build/doubles" / digest.hexdigest()[:16] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*command, "-o", library], check=True)
    return library


@functools.cache
def variables(*defines):
    """What a job needs to `import gpu`."""
    sources = [_HERE / "cupti_double.cpp", _HERE / "driver_double.cpp"]
    headers = [_HERE / "device_double.h", ROOT / "native/sources/cupti/abi.h"]
    allocator = _HERE / "allocator_double.cpp"
    compile = [*probe.compiler(), "-std=c++20", "-shared", "-fPIC", "-pthread", f"-I{ROOT / 'native'}"]
    # torch imports CUPTI's functions by version, and the version has the library's name.
    name = f"-Wl,-soname,libcupti.so.13,--version-script={_HERE / 'cupti.map'}"
    double = _built("libcupti.so.13", [*compile, *defines, *sources, name], *sources, *headers)
    # The driver's functions are in the same library, and are found through this one.
    link = ["-Wl,--no-as-needed", double, f"-Wl,-rpath,{double.parent},-soname,libcuda.so.1"]
    return {
        # Otherwise torch would load the real CUPTI first.
        "LD_PRELOAD": double,
        "DOUBLE_DRIVER": _built("libcuda.so.1", [*compile, *link]),
        "DOUBLE_ALLOCATOR": _built("allocator.so", [*probe.command([allocator]), "-O0"], allocator),
        "PYTHONPATH": _HERE,
    }


def nvml():
    """What a job's exporter needs to find the double of NVML."""
    source = _HERE / "nvml_double.cpp"
    return {
        "LD_LIBRARY_PATH": _built(
            "libnvidia-ml.so.1", [*probe.compiler(), "-shared", "-fPIC", source], source
        ).parent
    }
