"""Conversion of SIGINT, SIGTERM and SIGHUP to exceptions, so that partial outputs are cleaned up."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY_DELAY_S = 0.02
# Windows has no SIGHUP.
_STOP_SIGNALS = [
    signal_number for signal_number in signal.Signals if signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


@contextmanager
def raise_on_stop_signals() -> Iterator[None]:
    # An ignored signal stays ignored: SIGINT in a shell's background job, and SIGHUP under nohup.
    handled_signals = [
        signal_number for signal_number in _STOP_SIGNALS if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, _handle_signal) for signal_number in handled_signals
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    # Extension modules can suppress an exception during import, so defer the signal until the import ends.
    if any(caller.f_code.co_filename == "<frozen importlib._bootstrap>" for caller, _ in walk_stack(frame)):
        threading.Timer(_RETRY_DELAY_S, signal.raise_signal, [signal_number]).start()
    elif signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    else:
        if signal_number != signal.SIGTERM:
            # A closed terminal sends SIGHUP from both the shell and the kernel. The second must not abort the cleanup.
            signal.signal(signal_number, signal.SIG_IGN)
        sys.exit(128 + signal_number)
