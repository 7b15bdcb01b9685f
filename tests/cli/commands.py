"""Helpers that run `nndvs` in-process, which saves a second of imports, or in a subprocess to test signals."""

import io
import signal
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

from nndvs.cli.main import main

COMMAND = [sys.executable, "-m", "nndvs"]


def run_cli(*arguments, cwd="."):
    stdout = io.StringIO()
    stderr = io.StringIO()
    argv = ["nndvs", *map(str, arguments)]
    with chdir(cwd), patch.object(sys, "argv", argv), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as exit_error:
            code = exit_error.code or 0
    if isinstance(code, str):  # The interpreter prints a string exit code and exits with 1.
        print(code, file=stderr)
        code = 1
    return subprocess.CompletedProcess(argv, code, stdout.getvalue(), stderr.getvalue())


def run_cli_checked(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def start_cli(*arguments):
    """Start `nndvs` in a new process group, as a shell does."""

    def restore_default_handlers():  # A shell's background jobs ignore SIGINT, and their children inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.

    command = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, process_group=0, preexec_fn=restore_default_handlers
    )


def wait_until(condition):
    """Poll `condition` and return its first true value. The timeout only prevents a hang."""
    deadline_s = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline_s
        time.sleep(0.02)
    return value
