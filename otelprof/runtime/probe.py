"""Builds the probe against the user's torch, once, and loads it."""

import fcntl
import functools
import hashlib
import itertools
import os
import platform
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from otelprof import _native
from otelprof.core import log, signals
from otelprof.core.errors import ProbeError

_SOURCES = Path(_native.__file__).parent / "probe"
_BUILD_SECONDS = 300


@functools.cache
def load() -> _native.Probe:
    path = build()
    try:
        return _native.Probe(os.fsencode(path))
    except RuntimeError as error:
        raise ProbeError(f"the probe does not load: {error}. Delete {path.parent} to rebuild it") from None


def build() -> Path:
    """The compiled probe, from a cache if one has it."""
    folders = [cache / _build_key() for cache in _caches()]
    for folder in folders:
        if built := _find(folder):
            return built
    folder = _first_writable(folders)
    # The kernel drops the lock with its holder, so a killed build leaves none behind.
    with open(folder / "lock", "a") as lock:
        # Some NFS and Lustre mounts have no locks. Each rank then builds for itself, which is safe.
        with signals.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        return _find(folder) or _compile(folder)


def compiler() -> list[str]:
    import shlex

    command = shlex.split(os.environ.get("CXX", ""))
    for candidate in [command] if command else (["c++"], ["g++"], ["clang++"]):
        if shutil.which(candidate[0]):
            return candidate
    missing = f"CXX={command[0]!r} names no program" if command else "there is no C++ compiler"
    raise ProbeError(
        f"the probe cannot be built: {missing}. Install g++ 10 or later, point CXX at a compiler, "
        "or run `otelprof build` while the image still has one"
    )


def _caches() -> Iterator[Path]:
    if chosen := os.environ.get("OTELPROF_CACHE_DIR"):
        yield Path(chosen).absolute()
    else:
        yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "otelprof"
    yield Path(os.environ.get("TMPDIR") or "/tmp").absolute() / f"otelprof-{os.geteuid()}"


def _flags() -> list[str]:
    # The layout of `RecordFunction` depends on NDEBUG, and that of strings on the ABI.
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return [
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        abi,
        "-fPIC",
        "-fno-plt",
        "-shared",
        "-fvisibility=hidden",
        "-pthread",
    ]


def _build_key() -> str:
    digest = hashlib.sha256(repr((torch.version.git_version, platform.machine(), _flags())).encode())
    # Hosts with older C libraries may share this home directory.
    digest.update(repr(platform.libc_ver()).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}"


def _is_trusted(*paths: Path) -> bool:
    """We run what we load, so nobody else may have been able to write it."""
    statuses = [status for path in paths for status in (path.lstat(), path.stat())]
    return all(
        status.st_uid in (0, os.geteuid()) and (stat.S_ISLNK(status.st_mode) or not status.st_mode & 0o022)
        for status in statuses
    )


def _name_of(library: Path) -> str:
    """A library is named for its content, because loading a damaged one crashes the process."""
    return f"probe-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _find(folder: Path) -> Path | None:
    try:
        libraries = folder.glob("probe-*.so")
        return next(
            (p for p in libraries if _is_trusted(p, folder, folder.parent) and p.name == _name_of(p)), None
        )
    except OSError:
        return None


def _first_writable(folders: list[Path]) -> Path:
    for folder in folders:
        try:
            folder.parent.mkdir(0o755, parents=True, exist_ok=True)
            folder.mkdir(0o755, exist_ok=True)
        except OSError:
            continue
        if _is_trusted(folder, folder.parent) and os.access(folder, os.W_OK):
            return folder
    raise ProbeError(
        f"the probe cannot be built: neither {' nor '.join(str(folder.parent) for folder in folders)} is "
        "writable by this user alone. Set OTELPROF_CACHE_DIR to a folder that is"
    )


def command(sources: list[Path]) -> list[str]:
    """Compiles a library against the installed torch."""
    root = Path(torch.__file__).parent
    # Nearly all the time goes on torch's headers, so they are read once.
    as_one_file = [*(word for source in sources[1:] for word in ("-include", str(source))), str(sources[0])]
    libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    return [*compiler(), *_flags(), "-isystem", str(root / "include"), *as_one_file, *libraries]


def _cuda_flags() -> list[str]:
    """NVIDIA's wheels lack the `crt` headers, which Triton's wheel and a toolkit have."""
    packages = Path(torch.__file__).parents[1]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    wheels = [
        f"nvidia/cu{str(torch.version.cuda).partition('.')[0]}",
        "nvidia/cuda_runtime",
        "triton/backends/nvidia",
    ]
    folders = [root / "include" for root in (*(packages / wheel for wheel in wheels), toolkit)]
    includes = [word for folder in folders if folder.is_dir() for word in ("-isystem", str(folder))]
    return ["-DOTELPROF_CUDA", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", *includes, "-lc10_cuda"]


def _compile(folder: Path) -> Path:
    """Each optional part that does not build costs only its own feature."""
    parts = {}
    if torch.version.cuda is not None:
        parts["GPU allocations (set CUDA_HOME if CUDA's headers are missing)"] = _cuda_flags()
    if torch.distributed.is_available():
        parts["the groups of collectives"] = ["-DOTELPROF_DISTRIBUTED"]
    plain = command(sorted(_SOURCES.glob("*.cpp")))
    for left_out in (
        each for count in range(len(parts) + 1) for each in itertools.combinations(parts, count)
    ):
        flags = [flag for part, own in parts.items() if part not in left_out for flag in own]
        try:
            built = _run_compiler([*plain, *flags], folder)
            break
        except ProbeError:
            if len(left_out) == len(parts):
                raise
    if left_out:
        log.say(
            f"the probe is built so that it will not see {' or '.join(left_out)}. "
            f"Delete {folder} to try again; the compiler's output is in its build.log"
        )
    return built


def _run_compiler(compile_probe: list[str], folder: Path) -> Path:
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            library = Path(scratch, "probe.so")
            result = subprocess.run(
                [*compile_probe, "-o", library],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_BUILD_SECONDS,
                # The compiler may be a wrapper written in Python.
                env={**os.environ, "OTELPROF": "0"},
            )
            if result.returncode != 0 or not library.exists():
                raise ProbeError(_explain_failure(compile_probe, result.stdout, folder / "build.log"))
            library.chmod(0o755)
            built = library.replace(folder / _name_of(library))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProbeError(f"the probe cannot be built in {folder}: {error}. Run `otelprof doctor`") from None
    log.say(f"built the probe for torch {torch.__version__}; later runs reuse it")
    return built


def _explain_failure(command: list[str], output: bytes, build_log: Path) -> str:
    import shlex

    build_log.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + output)
    lines = output.decode(errors="replace").splitlines() or ["no message"]
    reason = next((line for line in lines if "error" in line), lines[-1]).strip()[:200]
    return (
        f"the probe does not build against torch {torch.__version__} with {command[0]} ({reason}). "
        f"Point CXX at g++ 10 or later; the compiler's output is in {build_log}"
    )
