"""Files from phones, cameras and browsers, verified with ffprobe."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from nndvs.video import probe
from tests.requirements import require
from tests.video.media import SYNC_TOLERANCE_S, read_audio_samples
from tests.video.test_time_range import trim_video

CLIPS = sorted(Path(os.environ["NNDVS_CLIPS"], "formats").iterdir()) if os.environ.get("NNDVS_CLIPS") else []
COLOR_TAGS = ["pix_fmt", "color_range", "color_space", "color_primaries", "color_transfer"]
HDR_DATA = ["Mastering display metadata", "Content light level metadata"]
REWRITTEN_TAGS = {"encoder", "major_brand", "minor_version", "compatible_brands", "vendor_id", "alpha_mode"}


def run_ffprobe(path: Path) -> dict:
    command = ["ffprobe", "-v", "error", "-of", "json", "-skip_loop_filter", "all"]
    report = subprocess.run([*command, "-show_format", "-show_streams", "-show_frames", path], capture_output=True)
    assert report.returncode == 0, report.stderr
    file = json.loads(report.stdout)
    for stream in file["streams"]:
        stream["frames"] = [frame for frame in file["frames"] if frame.get("stream_index") == stream["index"]]
    return file


def filter_streams(file: dict, codec_type: str) -> list[dict]:
    return [stream for stream in file["streams"] if stream["codec_type"] == codec_type]


def get_timestamps_s(stream: dict) -> list[float]:
    return [float(frame["best_effort_timestamp_time"]) for frame in stream["frames"]]


def get_side_data(element: dict, names: list[str]) -> dict:
    return {
        data["side_data_type"]: data for data in element.get("side_data_list", []) if data["side_data_type"] in names
    }


def parse_hdr_values(hdr_data: dict) -> dict:
    fractions = {key: str(value).split("/") for data in hdr_data.values() for key, value in list(data.items())[1:]}
    return {key: int(parts[0]) / int(parts[1] if len(parts) > 1 else 1) for key, parts in fractions.items()}


def get_preserved_tags(element: dict) -> set[tuple[str, str]]:
    return {(key, value) for key, value in element.get("tags", {}).items() if key not in REWRITTEN_TAGS}


def measure_lag_s(before: np.ndarray, after: np.ndarray) -> float:
    size = 2 * max(len(before), len(after))
    correlation = np.fft.irfft(np.fft.rfft(after, size) * np.fft.rfft(before, size).conj())
    return ((int(np.argmax(correlation)) + size // 2) % size - size // 2) / 48000


@pytest.mark.parametrize("clip", CLIPS or [None], ids=lambda clip: clip and clip.name)
def test_preserves_streams_and_metadata(clip, rewrite):
    require(clip and shutil.which("ffprobe"), "needs NNDVS_CLIPS and ffprobe")
    output, result = rewrite(clip, crf=40)
    before = run_ffprobe(clip)
    after = run_ffprobe(output)
    input_video = filter_streams(before, "video")[0]
    [output_video] = filter_streams(after, "video")

    assert result.missing is None
    assert result.frames == len(input_video["frames"]) == (probe(clip).frame_count or result.frames)
    assert get_timestamps_s(output_video) == pytest.approx(get_timestamps_s(input_video), abs=5e-5)
    assert (output_video["width"], output_video["height"]) == (
        input_video["width"] // 2 * 2,
        input_video["height"] // 2 * 2,
    )
    assert output_video.get("sample_aspect_ratio", "1:1") == input_video.get("sample_aspect_ratio", "1:1")
    assert get_side_data(output_video, ["Display Matrix"]) == get_side_data(input_video, ["Display Matrix"])
    is_hevc = input_video["codec_name"] == "hevc" or "10" in input_video["pix_fmt"]
    assert output_video["codec_tag_string"] == ("hvc1" if is_hevc else "avc1")
    for tag in COLOR_TAGS:
        unset = "tv" if tag == "color_range" else None
        assert output_video["frames"][0].get(tag, unset) == input_video["frames"][0].get(tag, unset), tag
    input_hdr = parse_hdr_values(
        get_side_data(input_video, HDR_DATA) | get_side_data(input_video["frames"][0], HDR_DATA)
    )
    assert parse_hdr_values(get_side_data(output_video["frames"][0], HDR_DATA)) == pytest.approx(input_hdr, abs=1e-4)
    assert bool(get_side_data(input_video, ["DOVI configuration record"])) == any(
        "Dolby Vision" in note for note in result.notes
    )
    assert get_preserved_tags(before["format"]) <= get_preserved_tags(after["format"])
    assert get_preserved_tags(input_video) <= get_preserved_tags(output_video)

    for track, (input_audio, output_audio) in enumerate(
        zip(filter_streams(before, "audio"), filter_streams(after, "audio"), strict=True)
    ):
        assert get_preserved_tags(input_audio) <= get_preserved_tags(output_audio)
        for key in ["channels", "sample_rate", "disposition"]:
            assert output_audio[key] == input_audio[key]
        if input_audio["codec_name"] in ("aac", "opus"):
            assert output_audio["codec_name"] == input_audio["codec_name"]
            assert get_timestamps_s(output_audio) == pytest.approx(get_timestamps_s(input_audio), abs=SYNC_TOLERANCE_S)
        assert (
            abs(measure_lag_s(read_audio_samples(clip, track), read_audio_samples(output, track))) <= SYNC_TOLERANCE_S
        )

    dropped_indices = [
        stream["index"] for stream in before["streams"] if stream is not input_video and stream["codec_type"] != "audio"
    ]
    dropped_note = "".join(note for note in result.notes if note.startswith("Tracks not carried"))
    assert [index for index in range(len(before["streams"])) if f" {index} (" in dropped_note] == dropped_indices
    data = output.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


def test_transcodes_amr_with_several_frames_per_packet(clips, rewrite):
    source = clips / "formats/old_phone_h263_amr.3gp"
    output, result = rewrite(source, "out.3gp", crf=40)
    assert result.notes == ["Tracks converted for 3gp: 1 (audio, amr_nb) to aac."]
    assert abs(measure_lag_s(read_audio_samples(source), read_audio_samples(output))) <= SYNC_TOLERANCE_S
    part, _ = trim_video(shutil.copy(source, output.with_name("in.3gp")), 2.432, 4)  # The start is inside a packet.
    expected = read_audio_samples(source)[round(2.432 * 48000) : 4 * 48000]
    assert abs(measure_lag_s(expected, read_audio_samples(part))) <= SYNC_TOLERANCE_S
