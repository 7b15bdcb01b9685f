"""The exceptions of the public API. The command line prints each as one message, with no traceback."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class NndvsError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class FrameError(NndvsError, ValueError):
    """A frame has an unsupported type, shape, bit depth, pixel aspect or timestamp."""


class ArgumentError(NndvsError, TypeError, ValueError):
    """An argument or option with a wrong type or value, or one that conflicts with another."""


class BundleError(NndvsError):
    """A bundle is missing, corrupt, of another kind or of a newer format version."""


class BackendError(NndvsError):
    """A backend is unknown, is not installed, or cannot run a graph."""


class VideoError(NndvsError):
    """A video file cannot be read, or cannot be written in the requested container or codec."""


class MeshFileError(NndvsError):
    """A mesh file is missing, corrupt, of a newer format version, or from another video."""


class OutputError(NndvsError):
    """An output path exists, is also an input, or has too little free space."""


class ToleranceError(NndvsError):
    """Exported graphs, or an app's outputs, differ from the float models by more than a tolerance."""


class DependencyError(NndvsError):
    """An optional package or program is not installed."""


def describe_os_error(error: OSError) -> str:
    """Return the message to show for `error`, with a remedy."""
    return f"{error}. Check the path, its permissions and the free space."


def format_install_command(extra: str) -> str:
    """Return the shell command that adds the package extra `extra` to this environment.

    It names this interpreter, whose pip reads the extra from the installed nndvs. Another environment's pip would
    search a package index for nndvs.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", f"nndvs[{extra}]"])


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to a `DependencyError` with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DependencyError(
            f"This needs the package '{error.name}', which is not installed. "
            f"Run: {format_install_command(extra)}, "
            f'or in the nndvs checkout: pip install -c constraints.txt ".[{extra}]"'
        ) from error
