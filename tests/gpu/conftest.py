"""Every test here needs an NVIDIA GPU, nvcc, and a Python with PyTorch, Triton and JAX."""

import shutil
import subprocess

import pytest

from support.gpu_jobs import build_library


@pytest.fixture(scope="session", autouse=True)
def require_gpu():
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def cupti_probe(tmp_path_factory):
    return build_library("cupti_probe.c", tmp_path_factory.mktemp("cupti_probe"))
