import subprocess
import sys


def run_nndvs(*arguments, entry="main", without=()):
    """Run a command in a new process, in which importing any of the packages `without` fails."""
    blocked_modules = dict.fromkeys(without)
    code = f"import sys; sys.modules.update({blocked_modules}); from nndvs.cli.main import {entry}; {entry}()"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def get_error_line(result):
    """Assert that the command failed with exactly one line of output, and return that line."""
    assert result.returncode == 1 and not result.stdout
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    return line
