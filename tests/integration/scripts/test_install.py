"""Installation from a wheel and from Git, and the modules that light commands import."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from support.captures import CaptureBuilder, to_unix_ns
from support.cli_processes import parse_sorted_csv_rows
from support.paths import REPOSITORY_ROOT


def run_and_get_output(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def commit_working_tree_copy(directory):
    """Copy the working tree into a new repository, so that uncommitted changes are tested too."""
    shutil.copytree(
        REPOSITORY_ROOT,
        directory,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests", "__pycache__"),
    )
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "--message=test"]):
        run_and_get_output("git", *arguments, cwd=directory)
    return directory


@pytest.mark.timeout(600)
def test_wheel_and_git_installs_export_and_compile_once_when_read_only(tmp_path):
    capture = CaptureBuilder()
    capture.add_launch(2, 7, 0, "Add")
    capture.add_task_records(2, 7, 10)
    capture_path = capture.write(tmp_path)
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory was imported')")
    source = commit_working_tree_copy(tmp_path / "source")
    run_and_get_output(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", source)

    # A .pth file shares the dependencies. The editable install is not shared: nested .pth files are ignored.
    venv.create(venv_directory := tmp_path / "venv")
    (packages,) = venv_directory.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = (sys.executable, "-m", "pip", "--python", venv_directory / "bin/python")
    environment = {"PATH": os.defpath, "HOME": str(tmp_path / "user")}
    caches = []
    for requirement in (*tmp_path.glob("dist/*.whl"), f"git+file://{source}"):
        shutil.rmtree(packages / "tasktap", ignore_errors=True)
        run_and_get_output(*pip, "install", "--no-deps", "--no-compile", "--ignore-installed", requirement)
        assert [path.name for path in packages.iterdir() if not path.suffix] == ["tasktap"]
        assert (packages / "tasktap/py.typed").exists()
        for module in packages.rglob("__init__.py"):  # A file blocks the cache directory, even for root.
            module.with_name("__pycache__").touch()

        table = run_and_get_output(
            venv_directory / "bin/tasktap", "export", capture_path, "-o", "-", cwd=tmp_path, env=environment
        )
        row = (
            "0",
            "2",
            "7",
            "",
            "Add",
            "Add",
            "KERNEL_AIVEC",
            str(to_unix_ns(10)),
            str(to_unix_ns(19)),
            "ok",
        )
        assert parse_sorted_csv_rows(table) == [row]
        caches.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("user/**/*.nb?")})
    assert caches[0]
    assert caches[1] == caches[0]


def test_cli_and_control_functions_do_not_import_numpy():
    code = "import sys, tasktap.scripts.cli; from tasktap import status, teams; print('numpy' in sys.modules)"
    assert run_and_get_output(sys.executable, "-c", code) == "False\n"


@pytest.mark.parametrize("argument", ["--help", "status"])
def test_light_command_does_not_import_numpy(argument, run_directory):
    result = subprocess.run(
        [sys.executable, "-P", "-X", "importtime", "-m", "tasktap.scripts", argument],
        env=os.environ | {"TASKTAP_DIR": str(run_directory)},
        capture_output=True,
        text=True,
    )
    assert "typer" in result.stderr
    assert "numpy" not in result.stderr


def test_client_imports_neither_numba_nor_pyarrow():
    code = "import sys; from tasktap import *; print(sorted({'numba', 'pyarrow'} & set(sys.modules)))"
    assert run_and_get_output(sys.executable, "-c", code) == "[]\n"
