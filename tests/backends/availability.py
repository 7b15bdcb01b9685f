import os

import pytest

from nndvs.backends.registry import get_backend


def require_backend(name):
    """Return the backend `name`. If it is not installed, skip the test, or fail it in CI."""
    backend = get_backend(name)
    if requirements := backend.find_missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} needs {requirements[0]}")
    return backend
