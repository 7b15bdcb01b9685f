"""Find the files of a dataset."""

from collections.abc import Sequence
from pathlib import Path

from nndvs.errors import NndvsError


def find_input_files(directories: Sequence[Path], input_suffix: str, target_suffix: str, subcommand: str) -> list[Path]:
    """Return the input file of every pair in `directories`, at any depth.

    Raise NndvsError if a directory has none. `nndvs dataset SUBCOMMAND` writes such directories.
    """
    paths: list[Path] = []
    for directory in directories:
        # Skip hidden files: copying from macOS adds one beside each file.
        matches = sorted(directory.rglob(f"[!.]*{input_suffix}"))
        if not matches:
            raise NndvsError(
                f"{directory} is not a directory with N{input_suffix} and N{target_suffix} files. "
                f"Create one from videos with `nndvs dataset {subcommand}`."
            )
        paths += matches
    return paths
