import os

import pytest


def require(is_available, reason):
    """Skip the test unless `is_available`. In CI, which installs everything, fail it instead."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
