"""Detection of the tags that a muxer dropped, by reading its output back."""

import re
from collections.abc import Mapping
from pathlib import Path

import av

from nndvs.video.quicktime import TRACK_METADATA, read_keyed_items
from nndvs.video.tags import filter_preserved_tags
from nndvs.video.tracks import CarriedData

# The values that muxers write for unset tags.
_DEFAULT_TAGS = {("language", "und"), ("service_name", "Service01"), ("service_provider", "FFmpeg")}
# FFmpeg's 3GP muxers write these in 3GPP asset boxes, most of which its demuxer does not read.
_3GP_TAGS = {"album", "artist", "author", "comment", "copyright", "date", "genre", "title"}
_LANGUAGE_SUFFIX = re.compile(r"-[a-z]{3}$")
# A shorter value under another key may be a coincidence, and not a renamed tag.
_MIN_DISTINCT_VALUE_LENGTH = 4


def find_dropped_tags(
    carried: CarriedData, output_path: Path, muxer: str, stream_indices: Mapping[int, int]
) -> list[str]:
    """Return the source's tags that `output_path` lacks. `stream_indices` maps input to output streams."""
    source = carried.source
    file_tags = _normalize_tags(source.container.metadata)
    # The whitelist keeps FFmpeg from decoding frames while it probes, and Capture discards the errors that it logs.
    with av.logging.Capture(), av.open(f"file:{output_path}", options={"codec_whitelist": "none"}) as output:
        output_file_tags = _normalize_tags(output.metadata)
        output_stream_tags = {stream.index: _normalize_tags(stream.metadata) for stream in output.streams}
        has_chapters = bool(output.chapters())
    if muxer in ("3gp", "3g2"):
        output_file_tags |= {key: file_tags[key] for key in file_tags.keys() & _3GP_TAGS}
    # MP4 and MOV store the file's timecode in the video track.
    timecode_tags = {key: tags[key] for tags in output_stream_tags.values() for key in tags.keys() & {"timecode"}}
    names = _find_missing_keys(file_tags, output_file_tags | timecode_tags)
    for source_index, output_index in sorted(stream_indices.items()):
        tags = _normalize_tags(source.container.streams[source_index].metadata)
        tags = {key: value for key, value in tags.items() if file_tags.get(key) != value}
        missing_keys = _find_missing_keys(tags, output_stream_tags.get(output_index, {}))
        names += [f"{key} of track {source_index}" for key in missing_keys]
    if source.is_format("mov"):
        names += [f"{key} of a track" for key in read_keyed_items(source.path, TRACK_METADATA)]
    if carried.list_chapters() and not has_chapters:
        names.append("chapters")
    return names


def _normalize_tags(tags: dict[str, str]) -> dict[str, str]:
    lowercase = {key.lower(): value for key, value in filter_preserved_tags(tags).items() if value}
    normalized = {}
    for key, value in lowercase.items():
        # FFmpeg reports a tag with a language twice: as "location" and as "location-eng".
        is_duplicate = (base_key := _LANGUAGE_SUFFIX.sub("", key)) != key and lowercase.get(base_key) == value
        if not is_duplicate and key != "handler_name" and (key, value) not in _DEFAULT_TAGS:
            normalized["title" if key == "name" else key] = value
    return normalized


def _find_missing_keys(expected: dict[str, str], actual: dict[str, str]) -> list[str]:
    distinct_values = {value for value in actual.values() if len(value) >= _MIN_DISTINCT_VALUE_LENGTH}
    return [key for key, value in expected.items() if key not in actual and value not in distinct_values]
