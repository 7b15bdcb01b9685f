"""Atomic writes, and the checks that protect existing files from being overwritten."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nndvs.errors import OutputError
from nndvs.permissions import read_permissions, restrict_permissions


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise `OutputError` if `path` is one of `inputs`, is not a regular file, or exists and `force` is false.

    Call it before any long work.
    """
    if "\0" in str(path):
        raise OutputError(f"{str(path)!r} has a null character. Choose another output path.")
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise OutputError(f"{path} is also an input. Choose another output path.")
    if not path.is_file():
        raise OutputError(f"{path} exists and is not a file. Choose another output path.")
    if not force:
        raise _create_exists_error(path)


def check_directory_output(path: Path, description: str, is_expected: Callable[[Path], bool], *, force: bool) -> None:
    """Raise `OutputError` unless `path` is absent, has no files, or may be replaced.

    It may be replaced if `force` is true and `is_expected` accepts every file in it. `description` names such a
    directory in the message, as in "a dataset".
    """
    if not path.exists():
        return
    files = [file for file in path.rglob("*") if not file.is_dir()]
    if not (path.is_dir() and all(map(is_expected, files))):
        raise OutputError(f"{path} exists and is not {description} that nndvs wrote. Choose another output path.")
    if files and not force:
        raise _create_exists_error(path)


def _create_exists_error(path: Path) -> OutputError:
    return OutputError(f"{path} already exists. Choose another output path, or pass --force to replace it.")


def check_free_space(path: Path, size_bytes: int, remedy: str) -> None:
    """Raise `OutputError`, with the sentence `remedy`, unless the file system of `path` has `size_bytes` free."""
    existing_parent = next(directory for directory in path.resolve().parents if directory.exists())
    free_bytes = shutil.disk_usage(existing_parent).free
    if size_bytes > free_bytes:
        raise OutputError(
            f"{path} would take {size_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free. {remedy}"
        )


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `OutputError` for `path`."""
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or write to another disk." if is_disk_full else "Choose a writable directory."
        raise OutputError(f"Cannot write {path}: {error.strerror}. {remedy}") from error


@contextmanager
def atomic_write(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path with the same name. On success, the file or directory created there moves to `path`.

    The temporary directory has mode 700. The result is no more readable than any of `inputs`, or than what it replaces.
    """
    path = path.resolve()
    limits = {read_permissions(file) for file in [*inputs, *([path] if path.exists() else [])]}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".nndvs-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, "new", path.name)
        temporary_path.parent.mkdir()
        # A file system that rejects chmod fails here, before the long work.
        restrict_permissions(temporary_path.parent, limits)
        yield temporary_path
        for file in [temporary_path, *temporary_path.rglob("*")]:
            if file.is_file():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            restrict_permissions(file, limits)
        if not (temporary_path.is_dir() and path.is_dir()):
            temporary_path.replace(path)
            return
        # One rename cannot replace a directory, so the backup is restored if the second rename fails.
        backup_path = path.rename(Path(temporary_directory, "old"))
        try:
            temporary_path.rename(path)
        except BaseException:
            backup_path.rename(path)
            raise
