from contextlib import contextmanager

import pytest

from nndvs.training import loop


@pytest.fixture
def interrupt_after_first_step(monkeypatch):
    """A context manager in which a training run saves a checkpoint after one step, and is then interrupted."""
    save_checkpoint = loop.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    @contextmanager
    def interrupt():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop, "CHECKPOINT_INTERVAL_S", -1)
            patch.setattr(loop, "save_checkpoint", save_and_interrupt)
            yield

    return interrupt
