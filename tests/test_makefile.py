import os
import shutil
import subprocess
import sys

import pytest

from tests.requirements import require

MAKE = shutil.which("make")


@pytest.fixture
def checkout(pytestconfig, tmp_path):
    """The Makefile's inputs, and a bin/ with no Python in it that serves as the whole PATH."""
    require(MAKE, "needs make")
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "cat").symlink_to(shutil.which("cat"))
    return tmp_path


def write_python_stub(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {version}\n")
    path.chmod(0o755)


def write_venv_stub(checkout, version):
    write_python_stub(checkout / ".venv" / "bin" / "python", version)
    (checkout / ".venv" / "bin" / "pip").touch()
    (checkout / ".venv" / "pyvenv.cfg").touch()


def run_make(checkout, *arguments):
    command = [MAKE, "--dry-run", "quickstart", *arguments]
    environment = {"PATH": os.fspath(checkout / "bin")}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def get_error_line(result):
    assert result.returncode != 0 and not result.stdout
    (line,) = result.stderr.splitlines()
    return line


def test_uses_versioned_interpreter(checkout):
    write_python_stub(checkout / "bin" / "python3", "3.15")
    (checkout / "bin" / "python3.14").symlink_to(sys.executable)
    assert run_make(checkout).stdout.startswith("python3.14 -m venv .venv\n")


def test_missing_interpreter_prints_install_instructions(checkout):
    assert "Install 3.14 from" in get_error_line(run_make(checkout))


def test_rejects_wrong_python_variable_despite_valid_venv(checkout):
    write_venv_stub(checkout, "3.14")
    write_python_stub(checkout / "bin" / "python3", "3.15")
    assert run_make(checkout).returncode == 0
    assert "'python3' is missing or is not Python 3.14" in get_error_line(run_make(checkout, "PYTHON=python3"))


def test_rejects_venv_of_other_version(checkout):
    write_venv_stub(checkout, "3.11")
    assert "rm -r .venv" in get_error_line(run_make(checkout))
