"""Runs each check in a process of its own, since CUPTI cannot be reset, and prints one table."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time

# With the probe's build, this stays within ten minutes.
SECONDS = 500


def run(name, seconds, keep):
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "OTELPROF_DIR": folder,
            "OTELPROF_STRICT": "1",
            "OTEL_METRICS_EXPORTER": "none",
            "KINETO_LOG_LEVEL": "6",
        }
        environment = {
            key: value
            for key, value in os.environ.items()
            if key == "OTELPROF_CACHE_DIR" or not key.startswith(("OTEL_", "OTELPROF"))
        }
        command = [sys.executable, "-c", f"from hardware.checks import {name}; print({name}())"]
        try:
            done = subprocess.run(
                command, env=environment | variables, capture_output=True, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return "FAIL", f"took over {seconds:.0f} s"
        finally:
            if keep:
                shutil.copytree(folder, os.path.join(keep, name), dirs_exist_ok=True)
    if done.returncode != 0:
        print(done.stderr, file=sys.stderr)
    output = (done.stdout if done.returncode == 0 else done.stderr).strip()
    return "ok" if done.returncode == 0 else "FAIL", output.rpartition("\n")[
        2
    ] or f"exit status {done.returncode}"


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu CHECKS=")
    parser.add_argument("names", nargs="*", help="the checks to run; default all")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the simulated GPU: smaller, and not timed"
    )
    parser.add_argument("--keep", metavar="FOLDER", help="copy what each check recorded to this folder")
    arguments = parser.parse_args()
    deadline = time.monotonic() + SECONDS
    if arguments.rehearse:
        os.environ.update(HARDWARE_IS_A_DOUBLE="1", SIMGPU_MIB="16384")
    from hardware import checks, device

    print(device.describe(), flush=True)
    known = [check.__name__ for check in checks.ALL]
    for unknown in set(arguments.names) - set(known):
        parser.error(f"there is no check {unknown}: there are {', '.join(known)}")
    subprocess.run([sys.executable, "-m", "otelprof", "build"], check=True)

    healthy, names = True, arguments.names or known
    while names and (left := deadline - time.monotonic()) > 120:
        start = time.monotonic()
        status, text = run(name := names.pop(0), min(left, 200), arguments.keep)
        healthy &= status == "ok"
        print(f"{status:<4}  {name:<22}  {time.monotonic() - start:3.0f} s  {text[:500]}", flush=True)
    if names:
        print(f'Time is up. For the rest, run: make test-gpu CHECKS="{" ".join(names)}"')
    sys.exit(not healthy or bool(names))


main()
