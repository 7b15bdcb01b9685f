"""Suppression of the converters' and engines' log output."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def suppress_logs(*, verbose: bool = False) -> Iterator[None]:
    """Discard the process's stdout and stderr, unless `verbose`.

    The libraries also log from C++, so the file descriptors themselves are redirected.
    """
    with ExitStack() as stack:
        if not verbose:
            _flush_streams()
            null_device = stack.enter_context(Path(os.devnull).open("wb"))
            for descriptor in (1, 2):
                saved_descriptor = os.dup(descriptor)
                stack.callback(os.close, saved_descriptor)
                stack.callback(os.dup2, saved_descriptor, descriptor)
                os.dup2(null_device.fileno(), descriptor)
            stack.callback(_flush_streams)
        yield


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
