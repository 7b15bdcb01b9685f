"""What a long command does while it waits: its idle threads sleep, and a terminal shows the current step."""

import os
import subprocess
import sys

import pytest

from tests.export.markers import LINUX_ONLY

ACTIVITY_SCRIPT = """
import sys, time
from nndvs.export.logs import suppress_logs
from nndvs.progress import show_activity
with show_activity("Converting"), suppress_logs():
    print("converter log", file=sys.stderr)
    time.sleep(1)
"""


@LINUX_ONLY
def test_openmp_threads_do_not_spin(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [
        sys.executable,
        "-m",
        "nndvs",
        "export",
        "onnx",
        "-o",
        tmp_path / "bundle",
        "--lookahead",
        "3",
        "--verbose",
    ]
    result = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True, text=True)
    assert {line.strip() for line in result.stderr.splitlines() if "GOMP_SPINCOUNT" in line} == {"GOMP_SPINCOUNT = '0'"}


def test_activity_updates_on_terminal_while_logs_are_suppressed():
    primary, secondary = pytest.importorskip("pty").openpty()
    with os.fdopen(primary, "rb", buffering=0) as terminal, os.fdopen(secondary, "wb") as stderr:
        command = [sys.executable, "-c", ACTIVITY_SCRIPT]
        subprocess.run(command, stderr=stderr, env=os.environ | {"TERM": "xterm"}, check=True)
        output = terminal.read(1 << 16)
    # The first and the last update come before and after the suppression.
    assert output.count(b"Converting") > 2
    assert b"converter log" not in output
