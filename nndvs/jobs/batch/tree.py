"""Discovery of a batch's inputs, and naming of their outputs."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from nndvs.errors import ArgumentError
from nndvs.video.containers import can_write
from nndvs.video.paths import VIDEO_SUFFIXES, reject_image_sequence


@dataclass
class Tree:
    """Paths are relative to the input directory."""

    videos: list[Path] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)


def scan_directory(input_directory: Path, output_directory: Path) -> Tree:
    """List `input_directory` recursively, except `output_directory`, hidden names and directory symlinks."""
    if not input_directory.is_dir():
        reject_image_sequence(input_directory)
        remedy = "For one file, use nndvs stabilize." if input_directory.exists() else "Check the path."
        raise ArgumentError(f"{input_directory} is not a directory. {remedy}")
    if output_directory.exists() and (not output_directory.is_dir() or output_directory.samefile(input_directory)):
        problem = "the input directory" if output_directory.is_dir() else "a file"
        raise ArgumentError(f"{output_directory} is {problem}. Choose another output.")
    tree = Tree()
    output_file_id = get_file_id(output_directory)

    def record_unreadable(error: OSError) -> None:
        message = f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
        tree.unreadable[Path(error.filename).relative_to(input_directory)] = message

    for directory, subdirectories, files in os.walk(input_directory, onerror=record_unreadable):
        relative_directory = Path(directory).relative_to(input_directory)
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        if output_file_id:
            subdirectories[:] = [
                name for name in subdirectories if get_file_id(Path(directory, name)) != output_file_id
            ]
        tree.ignored += [relative_directory / name for name in subdirectories if Path(directory, name).is_symlink()]
        for path in (relative_directory / name for name in files if not name.startswith(".")):
            (tree.videos if path.suffix.lower() in VIDEO_SUFFIXES else tree.ignored).append(path)
    if not tree.videos and not tree.unreadable:
        reject_image_sequence(input_directory)
        raise ArgumentError(
            f"Found no video in {input_directory}. Video file names end in {' '.join(sorted(VIDEO_SUFFIXES))}"
        )
    tree.videos.sort()
    tree.ignored.sort()
    return tree


def get_output_name(video: Path, codec: str | None) -> Path:
    """Return `video` if its container is writable. Otherwise append ".mp4", so a.wmv and a.mp4 do not collide."""
    return video if can_write(video, codec) else video.with_name(f"{video.name}.mp4")


def get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the (device, inode) of `path`, or None if it is inaccessible."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


def list_input_paths(input_directory: Path, name: Path) -> list[Path]:
    """Return `input_directory`, each directory from there to `name`, and `name`. All restrict access to `name`."""
    return [input_directory / path for path in (*reversed(name.parents), name)]
