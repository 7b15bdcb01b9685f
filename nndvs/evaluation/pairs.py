"""Pairing of source videos with their stabilized outputs."""

from collections import defaultdict
from pathlib import Path

from nndvs.errors import ArgumentError
from nndvs.video import find_videos


def find_pairs(source: Path, output: Path) -> dict[str, tuple[Path, Path]]:
    """Return each (source, output) pair by the source's relative path.

    `source` and `output` are two files or two directories. In directories, an output has its source's relative path,
    with any video extension. Raises `ArgumentError` unless each source has exactly one output.
    """
    sources = find_videos([source])
    outputs = find_videos([output])
    if source.is_dir() != output.is_dir():
        raise ArgumentError(f"Only one of {source} and {output} is a directory. Pass two files or two directories.")
    if not source.is_dir():
        return {source.name: (source, output)}
    sources = _exclude_nested(sources, source, output)
    outputs = _exclude_nested(outputs, output, source)
    outputs_by_stem = defaultdict(list)
    for path in outputs:
        outputs_by_stem[path.relative_to(output).with_suffix("")].append(path)
    pairs = {}
    for path in sources:
        name = path.relative_to(source)
        matches = [output / name] if output / name in outputs else outputs_by_stem[name.with_suffix("")]
        if len(matches) != 1:
            raise ArgumentError(
                f"{output} has {len(matches) or 'no'} videos named {name.with_suffix('')}. "
                "Provide one output of the same name for each source, or pass two files."
            )
        pairs[name.as_posix()] = (path, matches[0])
    if not pairs:
        raise ArgumentError(f"Every video in {source} is inside {output}. Pass the source directory first.")
    return pairs


def _exclude_nested(videos: list[Path], directory: Path, other_directory: Path) -> list[Path]:
    """If `other_directory` is inside `directory`, remove its files from `videos`."""
    if directory.resolve() not in other_directory.resolve().parents:
        return videos
    return [video for video in videos if other_directory.resolve() not in video.resolve().parents]
