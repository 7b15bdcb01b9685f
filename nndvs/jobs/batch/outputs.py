"""The output directory: its lock, the checks before an output is replaced, and the commit of a finished file."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nndvs.bundle.reader import hash_file
from nndvs.errors import OutputError
from nndvs.files import atomic_write, check_output
from nndvs.jobs.batch.directories import create_directory
from nndvs.jobs.batch.records import STATE_DIRECTORY, FileFingerprint, Record, read_record, write_record
from nndvs.jobs.batch.task import get_lease_path


@contextmanager
def lock_directory(output_directory: Path, input_directory: Path) -> Iterator[Path]:
    """Lock the output directory, and yield an empty work directory. On exit, the processes that use it stop."""
    state_directory = output_directory.absolute() / STATE_DIRECTORY
    create_directory(output_directory, [input_directory])
    create_directory(state_directory, [input_directory])
    try:
        lock = FileLock(state_directory / "lock").acquire(blocking=False)
    except Timeout:
        raise OutputError(
            f"Another batch is writing to {output_directory}. Wait for it, or choose another output."
        ) from None
    with lock:
        for stale_directory in state_directory.glob("work-*"):
            _remove_work_directory(stale_directory)
        work_directory = state_directory / f"work-{uuid.uuid4().hex}"
        try:
            work_directory.mkdir()
            get_lease_path(work_directory).touch()
            yield work_directory
        finally:
            _remove_work_directory(work_directory)


def _remove_work_directory(work_directory: Path) -> None:
    with suppress(OSError):
        get_lease_path(work_directory).unlink()
    shutil.rmtree(work_directory, ignore_errors=True)


@dataclass
class Output:
    """One video's output file. `name` is relative to `output_directory`.

    `input_paths` come from `list_input_paths`, and `settings` from `describe_settings`.
    """

    input_paths: list[Path]
    output_directory: Path
    name: Path
    settings: list[dict[str, Any]]
    force: bool
    save_mesh_directory: Path | None = None
    load_mesh_directory: Path | None = None
    _initial_stat: tuple[int, int, int] | None = None
    _replaced: FileFingerprint | None = None
    _replaced_record: Record | None = None

    @property
    def source(self) -> Path:
        return self.input_paths[-1]

    @property
    def path(self) -> Path:
        return self.output_directory / self.name

    @property
    def saved_mesh_path(self) -> Path | None:
        return self._get_mesh_path(self.save_mesh_directory)

    @property
    def loaded_mesh_path(self) -> Path | None:
        return self._get_mesh_path(self.load_mesh_directory)

    def _get_mesh_path(self, directory: Path | None) -> Path | None:
        return directory and directory / f"{self.source.relative_to(self.input_paths[0])}.json"

    def check_existing(self) -> Record | None:
        """Return the record of an up-to-date output, or None if the output must be written.

        Raises OutputError if writing it would overwrite data that the batch cannot reproduce.
        """
        self._initial_stat = self._read_stat()
        if self.loaded_mesh_path:
            # The child reports a missing file.
            digest = hash_file(self.loaded_mesh_path) if self.loaded_mesh_path.is_file() else None
            self.settings = [settings | {"load_mesh": digest} for settings in self.settings]
        has_mesh = self._check_saved_mesh()
        if self._initial_stat is None:
            return None
        check_output(self.path, force=True)
        if self.force:
            return None
        record = read_record(self.output_directory, self.name)
        fingerprints = [record.output, record.replaced] if record else []
        self._replaced = next(
            (fingerprint for fingerprint in fingerprints if fingerprint and fingerprint.matches(self.path)), None
        )
        if not (record and self._replaced):
            raise self._create_conflict_error("was not written by a batch, or has changed since")
        is_current = self._replaced is record.output and record.has_settings(self.settings) and has_mesh
        if is_current and record.source.matches(self.source):
            if record.settings.get("bundle") != self.settings[0]["bundle"]:
                # Store the digest without phones/, so that the record stays valid if that directory is removed.
                with suppress(OSError):
                    write_record(
                        self.output_directory, self.name, replace(record, settings=self.settings[0]), self.input_paths
                    )
            return record
        self._check_same_video(record)
        self._replaced_record = record
        return None

    def _check_saved_mesh(self) -> bool:
        """Return False if a mesh file must be written. Raises OutputError if that would replace another file."""
        path = self.saved_mesh_path
        if path is None or not path.exists():
            return path is None
        check_output(path, force=True, inputs=[self.source])
        record = None if self.force else read_record(self.output_directory, self.name)
        if not (self.force or (record and record.mesh and record.mesh.matches(path))):
            raise OutputError(
                f"{path} was not written with {self.path}, or has changed since. "
                "Move it, or pass --force to replace it."
            )
        return True

    def _check_same_video(self, record: Record) -> None:
        # Only content identifies a video: a camera reuses file names, and with an unset clock also modification times.
        if not record.source.is_prefix_of(self.source):
            raise self._create_conflict_error(f"was made from another video, whose path was {record.source_path}")

    def commit(self, reply: dict[str, Any]) -> Record:
        """Write the record for a child's `reply`, and move its temporary file to the output path."""
        try:
            if self._read_stat() != self._initial_stat:
                raise OutputError(f"{self.path} appeared or changed during the batch, and was kept. Run it again.")
            if previous := self._replaced_record:
                has_same_source = reply["source"]["sha256"] == previous.source.sha256
                if not has_same_source:
                    self._check_same_video(previous)  # The input may have been replaced since `check_existing`.
                has_same_range = all(previous.settings.get(name) == self.settings[0][name] for name in ("start", "end"))
                # Another range of the same input may include damage that the previous one did not.
                if reply["missing"] and previous.missing is None and (has_same_range or not has_same_source):
                    raise self._create_conflict_error(f"is complete, and {self.source} is now damaged")
            record = Record(
                source_path=str(self.source.resolve()),
                source=FileFingerprint(**reply["source"]),
                settings=self.settings[0],
                output=FileFingerprint(**reply["output"]),
                replaced=self._replaced,
                frames=reply["frames"],
                notes=reply["notes"],
                missing=reply["missing"],
                mesh=reply["mesh_path"] and FileFingerprint.from_path(reply["mesh_path"]),
            )
            mesh_path = self.saved_mesh_path
            if mesh_path and self._check_saved_mesh():
                mesh_path.unlink()  # After SIGKILL, the new record would not identify the old file.
            write_record(self.output_directory, self.name, record, self.input_paths)
            if mesh_path and self.save_mesh_directory:
                self._move_file(reply["mesh_path"], self.save_mesh_directory, mesh_path)
            self._move_file(reply["temporary_path"], self.output_directory, self.path)
            return record
        finally:
            shutil.rmtree(reply["temporary_path"].parent, ignore_errors=True)

    def _move_file(self, file: Path, root_directory: Path, path: Path) -> None:
        for depth, directory in enumerate(reversed(self.name.parents), 1):
            create_directory(root_directory / directory, self.input_paths[:depth])
        with atomic_write(path, self.input_paths) as temporary_path:  # `path` may be on another file system.
            shutil.move(file, temporary_path)

    def _read_stat(self) -> tuple[int, int, int] | None:
        if not self.path.exists():
            return None
        stat = self.path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def _create_conflict_error(self, reason: str) -> OutputError:
        return OutputError(f"{self.path} {reason}. Move it, or pass --force to replace it.")
