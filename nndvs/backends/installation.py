"""Locates the system parts that `setup_engines.sh` installs."""

import os
import shlex
import sys
from pathlib import Path

from nndvs.backends.base import Requirement

SETUP_SCRIPT = Path(__file__).with_name("setup_engines.sh")


def get_engines_directory() -> Path:
    """Return the directory that the script installs into, by the same rule as the script."""
    data_directory = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    return Path(os.environ.get("NNDVS_ENGINES") or Path(data_directory, "nndvs/engines")).resolve()


def get_component_directory(component: str) -> Path:
    """Return the directory of `component`: "vulkan", "qemu" or "arm64"."""
    return get_engines_directory() / component


def is_installed(component: str) -> bool:
    """Return whether the script finished installing `component`."""
    return (get_component_directory(component) / ".nndvs-installed").is_file()


def require_setup(description: str) -> Requirement:
    """Return the requirement `description`, with the command that runs the script where it can run."""
    return Requirement(description, shlex.join(["bash", str(SETUP_SCRIPT)]) if sys.platform == "linux" else None)
