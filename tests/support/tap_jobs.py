"""Builds the fake vendor libraries, and starts jobs that use them."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tasktap.tap.environment import build_tap_environment, find_tap_library

from support.captures import require_dependency
from support.paths import TESTS_DIRECTORY

FAKES_DIRECTORY = TESTS_DIRECTORY / "fakes"
NVIDIA_PACKAGE_DIRECTORY = Path(sysconfig.get_path("platlib"), "nvidia/cu13")


@functools.cache
def _compile_fake_libraries():
    require_dependency(shutil.which("cc") and find_tap_library(), "a C compiler")
    require_dependency((NVIDIA_PACKAGE_DIRECTORY / "include/cupti.h").exists(), "NVIDIA's headers")
    build_directory = tempfile.TemporaryDirectory(prefix="fake-vendors-")
    for relative_path, source_name, *options in (
        ("cuda/libcuda.so.1", "cupti_driver.c"),
        ("cuda/libcupti.so.13", "cupti.c", "-l:libcuda.so.1"),
        ("ascend/libprofapi.so", "mspti_runtime.c", "-DPROFAPI"),
        ("ascend/libruntime.so", "mspti_runtime.c", "-lprofapi"),
        ("ascend/libmspti.so", "mspti.c"),
    ):
        library = Path(build_directory.name, relative_path)
        library.parent.mkdir(exist_ok=True)
        options += ["-O1", "-shared", "-fPIC", "-pthread", f"-I{NVIDIA_PACKAGE_DIRECTORY}/include"]
        options += [f"-Wl,-soname,{library.name}", f"-L{library.parent}"]
        subprocess.run(["cc", FAKES_DIRECTORY / source_name, "-o", library, *options], check=True)
    return build_directory


def build_fake_libraries(output_directory):
    """Create `cuda` and `ascend` in `output_directory`, and return it. A process compiles them only once."""
    for vendor in ("cuda", "ascend"):
        shutil.copytree(
            Path(_compile_fake_libraries().name, vendor), output_directory / vendor, dirs_exist_ok=True
        )
    return output_directory


def make_job_environment(library_directory, run_directory, **variables):
    return {
        "PATH": os.defpath,
        "PYTHONPATH": str(FAKES_DIRECTORY),
        "LD_LIBRARY_PATH": str(library_directory),
        "TASKTAP_DIR": str(run_directory),
        **variables,
    }


def make_cuda_job_command(code):
    """It silences Python's warning about forking with threads, such as the tap's or a real driver's."""
    return [
        sys.executable,
        "-S",
        "-Wignore:This process:DeprecationWarning",
        "-c",
        f"from cupti_job import *\n{code}",
    ]


@contextlib.contextmanager
def start_tapped_job(command, environment):
    """Start a job with the environment of `tasktap exec`. It must exit with 0 and an empty standard error."""
    environment, warnings = build_tap_environment(environment)
    assert not warnings
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            yield job
            job.stdin.close()
            assert (job.stderr.read(), job.wait()) == ("", 0)
        finally:
            job.kill()


def wait_for_job_marker(job, marker="ready"):
    assert job.stdout.readline() == f"{marker}\n", job.stderr.read()


def resume_job(job):
    print(file=job.stdin, flush=True)
