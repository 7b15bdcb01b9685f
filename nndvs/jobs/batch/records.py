"""Records of finished outputs. This is a stored format, specified in docs/batch.md."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from nndvs.bundle.reader import hash_file
from nndvs.bundle.result_store import PHONES_DIRECTORY
from nndvs.errors import OutputError
from nndvs.files import atomic_write
from nndvs.jobs.settings import DEFAULT_CROP, Settings

FORMAT_VERSION = 1
STATE_DIRECTORY = ".nndvs-batch"
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class FileFingerprint:
    """Identifies a file's content. The hash is recomputed only if the modification time differs, as in a copy."""

    size: int
    mtime_ns: int
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> FileFingerprint:
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns, hash_file(path))

    def matches(self, path: Path) -> bool:
        stat = path.stat()
        return stat.st_size == self.size and (stat.st_mtime_ns == self.mtime_ns or hash_file(path) == self.sha256)

    def is_prefix_of(self, path: Path) -> bool:
        """Return whether `path` starts with this content: it is the same file, or that file with data appended."""
        digest = hashlib.sha256()
        with path.open("rb") as file:
            for offset in range(0, self.size, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, self.size - offset)))
        return digest.hexdigest() == self.sha256


@dataclass(frozen=True)
class Record:
    """Written before its output is committed, so it also identifies the previous output, as `replaced`."""

    source_path: str
    source: FileFingerprint
    settings: dict[str, Any]
    output: FileFingerprint
    replaced: FileFingerprint | None
    frames: int
    notes: list[str]
    missing: str | None
    mesh: FileFingerprint | None = None

    def has_settings(self, accepted: list[dict[str, Any]]) -> bool:
        """Return whether the settings are in `accepted`. An option that the record lacks has its default value."""
        return describe_settings(Settings())[0] | self.settings in accepted


def describe_settings(settings: Settings) -> list[dict[str, Any]]:
    """Return each form in which a record may store `settings`. New records use the first.

    A bundle is represented by a digest of its content.
    """
    values = (
        asdict(settings)
        | {"crop": settings.crop or DEFAULT_CROP}
        | ({"mode": "offline"} if settings.is_offline else {})
    )
    if settings.bundle is None:
        return [values]
    return [values | {"bundle": digest} for digest in _list_bundle_digests(settings.bundle)]


def _list_bundle_digests(bundle: Path) -> list[str]:
    """Return the digest without `phones/`, then one digest after adding each of its files, oldest first.

    Older records include the benchmark results that the bundle contained when they were written.
    """
    hashes = {file: hash_file(file) for file in sorted(bundle.rglob("[!.]*")) if file.is_file()}
    results = [file for file in hashes if file.is_relative_to(bundle / PHONES_DIRECTORY)]
    results.sort(key=lambda file: file.stat().st_mtime_ns)
    return [
        hashlib.sha256("".join(digest for file, digest in hashes.items() if file not in excluded).encode()).hexdigest()
        for excluded in (set(results[count:]) for count in range(len(results) + 1))
    ]


def read_record(output_directory: Path, name: Path) -> Record | None:
    """Return the record of the output `name`, or None if it is missing or invalid."""
    try:
        # Unlike msgspec.json, json accepts the lone surrogates that stand for a file name's non-UTF-8 bytes.
        stored = json.loads(_get_record_path(output_directory, name).read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise OutputError(
                f"A newer nndvs wrote {output_directory / name}. Upgrade nndvs, or pass --force to replace it."
            )
        return msgspec.convert(stored, Record)
    except FileNotFoundError, ValueError, KeyError, TypeError, RecursionError:
        return None


def write_record(output_directory: Path, name: Path, record: Record, inputs: Iterable[Path]) -> None:
    """Atomically write the record of the output `name`, no more readable than `inputs`."""
    with atomic_write(_get_record_path(output_directory, name), inputs) as temporary_path:
        temporary_path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=2))


def _get_record_path(output_directory: Path, name: Path) -> Path:
    # The name is hashed because a suffix could make it exceed the file name length limit.
    return (
        output_directory
        / STATE_DIRECTORY
        / "finished"
        / f"{hashlib.sha256(os.fsencode(name.as_posix())).hexdigest()}.json"
    )
