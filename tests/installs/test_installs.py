"""Installs as users make them, from the last commit, and the demo job outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.jobs import ROOT
from support.spans import processes_in, steps_in


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    call("git", "clone", ROOT, folder / "clone")
    call(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"

    def create(self, python=sys.executable):
        call(python, "-m", "venv", self.bin.parent)
        return self

    def install(self, *requirements):
        call(self.bin / "pip", "install", "--no-compile", *requirements)

    def install_with_uv(self, *requirements):
        call(sys.executable, "-m", "uv", "pip", "install", "--python", self.bin / "python", *requirements)

    def run(self, *command):
        variables = {"OTELPROF": "1", "OTELPROF_DIR": "out", "OTELPROF_CACHE_DIR": str(self.folder / "cache")}
        return call(self.bin / command[0], *command[1:], cwd=self.folder, env=os.environ | variables)

    def run_demo(self):
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        said = self.run("python", shutil.copy(ROOT / "examples/train_gpt.py", self.folder)).stderr
        assert not any(
            trouble in said
            for trouble in ("internal error", "probe cannot", "does not build", "built without")
        ), said
        (process,) = processes_in(self.folder / "out")
        assert process["steps"]["train"]["slow"]["data"] >= 1
        assert all(
            process["steps"]["train"]["phases_ns"][phase] for phase in ("forward", "backward", "optimizer")
        )
        assert any(
            "pytorch.module.path" in op.attributes
            for step in steps_in(self.folder / "out")
            for op in step.find("aten::addmm")
        )
        return process["torch_version"]


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_installs_runs_and_leaves_nothing_behind(source, request, environment):
    package = f"git+{ROOT.as_uri()}" if source == "git" else request.getfixturevalue("built")[source]
    environment.create().install("torch==2.13.0", "numpy", package)
    environment.run_demo()
    call(environment.bin / "pip", "uninstall", "--yes", "otelprof")
    assert list(environment.bin.parent.rglob("otelprof*.*")) == []
    assert environment.run("python", "-c", "import torch").stderr == ""


@pytest.mark.parametrize(
    "pins", [["opentelemetry-sdk==1.27.0", "protobuf==4.*"], ["opentelemetry-sdk"]], ids=["oldest", "newest"]
)
def test_it_installs_beside_the_applications_own_sdk(pins, built, environment, receiver):
    environment.create().install("torch==2.13.0", "numpy", *pins, built["wheel"])
    environment.run("pip", "check")
    with mock.patch.dict(os.environ, receiver.variables, OTEL_METRICS_EXPORTER="otlp"):
        environment.run("python", ROOT / "examples/train_gpt.py", "--steps", "20")
    assert receiver.steps
    assert receiver.metrics


HANDLER = """
import otelprof, torch
with torch.profiler.profile(on_trace_ready=otelprof.trace_handler(), record_shapes=True):
    torch.ones(7, 7).exp()
"""


def test_one_wheel_survives_upgrades_of_torch(built, environment):
    environment.create().install("numpy", built["wheel"])
    for version in ("2.9.1", "2.13.0", "2.14.1", "2.16"):
        install = environment.install_with_uv if version == "2.16" else environment.install
        install(f"torch=={version}")
        assert environment.run_demo().startswith(version)
        environment.run("python", "-c", HANDLER)
        assert any(
            op.get("kineto.external_id")
            for step in steps_in(environment.folder / "out")
            for op in step.find("aten::exp")
        )
    # PyPI's last build is for CUDA.
    assert any(
        b"libc10_cuda" in file.read_bytes() for file in environment.folder.glob("cache/torch-2.14*/*.so")
    )
    assert "FAIL" not in environment.run("otelprof", "doctor").stdout


@pytest.mark.parametrize("python", os.environ.get("PYTHONS", "").split())
def test_other_pythons(python, built, environment):
    environment.create(Path(shutil.which(python))).install("torch==2.14.1", "numpy", built["sdist"])
    environment.run_demo()
