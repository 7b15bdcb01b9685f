import importlib
import signal
import time

import pytest

from nndvs.cli.signals import raise_on_stop_signals

SUPPRESSING_MODULE = """
import signal
try:
    signal.raise_signal({number})
    sum(range(1000))
except BaseException:
    pass
"""


@pytest.mark.parametrize(
    ("number", "expected_exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_survives_import_that_suppresses_exceptions(tmp_path, monkeypatch, number, expected_exception):
    (tmp_path / f"suppresses{number:d}.py").write_text(SUPPRESSING_MODULE.format(number=int(number)))
    monkeypatch.syspath_prepend(tmp_path)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(expected_exception), raise_on_stop_signals():
            importlib.import_module(f"suppresses{number:d}")
            for _ in range(3000):
                time.sleep(0.01)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def restore_sighup():
    handler = signal.getsignal(signal.SIGHUP)
    yield
    signal.signal(signal.SIGHUP, handler)


def test_second_sighup_does_not_abort_cleanup(restore_sighup):
    signal.signal(signal.SIGHUP, lambda *_: None)
    steps = []
    with pytest.raises(SystemExit, match="129"), raise_on_stop_signals():
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)
            steps.append("cleanup")
    assert steps == ["cleanup"]


def test_sighup_stays_ignored_under_nohup(restore_sighup):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with raise_on_stop_signals():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
