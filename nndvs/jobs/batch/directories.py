"""Output directories that are no more readable than the inputs that they mirror."""

from collections.abc import Iterable
from pathlib import Path

from nndvs.permissions import read_permissions, restrict_permissions


def create_directory(path: Path, inputs: Iterable[Path]) -> None:
    """Create `path`, no more readable than any of `inputs`. An existing directory keeps its permissions."""
    if not path.is_dir():
        limits = [read_permissions(source) for source in inputs]
        path.mkdir(parents=True, exist_ok=True)
        restrict_permissions(path, limits)
