"""Audio, subtitles and tags."""

import av
import pytest

from tests.video.media import (
    CLICK_TIME_S,
    CUES,
    SYNC_TOLERANCE_S,
    find_click_time_s,
    make_video,
    read_cues,
    read_track_codecs,
)


@pytest.mark.parametrize(
    ("source_name", "encoder", "name", "expected"),
    [
        ("in.mp4", "aac", "out.mp4", "aac"),
        ("in.mp4", "aac", "out.mkv", "aac"),
        ("in.mp4", "aac", "out.webm", "opus"),
        ("in.mkv", "aac", "out.mp4", "aac"),
        ("in.mkv", "ac3", "out.mp4", "ac3"),
        ("in.mkv", "flac", "out.mp4", "flac"),
        ("in.mkv", "libmp3lame", "out.mp4", "mp3"),
        ("in.mkv", "libopus", "out.mp4", "opus"),
        ("in.mkv", "libopus", "out.webm", "opus"),
        ("in.mkv", "libopus", "out.mov", "aac"),
        ("in.mov", "pcm_s16le", "out.mov", "pcm_s16le"),
        ("in.mov", "pcm_s24be", "out.mp4", "aac"),
        ("in.mov", "pcm_mulaw", "out.mkv", "flac"),
    ],
)
@pytest.mark.parametrize("start_s", [0, 0.1])
def test_audio_stays_in_sync(tmp_path, rewrite, source_name, encoder, name, expected, start_s):
    source = make_video(tmp_path / source_name, count=4, audio=[encoder] * 2, audio_start_s=start_s)
    output, result = rewrite(source, name)
    assert read_track_codecs(output)[:2] == [expected] * 2
    assert any("converted" in note for note in result.notes) == (expected != read_track_codecs(source)[0])
    for track in range(2):
        assert find_click_time_s(output, track) == pytest.approx(find_click_time_s(source, track), abs=SYNC_TOLERANCE_S)
    with av.open(output) as file:
        assert [stream.language for stream in file.streams.audio] == ["eng", "fra"]


@pytest.mark.parametrize("name", ["out.mp4", "out.webm"])
def test_transcoding_preserves_surround_channels(tmp_path, rewrite, name):
    output, _ = rewrite(make_video(tmp_path / "in.mov", audio=["pcm_s16le"], audio_layout="5.1(side)"), name)
    with av.open(output) as file:
        assert file.streams.audio[0].codec_context.channels == 6
    assert find_click_time_s(output) == pytest.approx(CLICK_TIME_S, abs=SYNC_TOLERANCE_S)


@pytest.mark.parametrize(
    ("source_name", "encoder", "name", "expected"),
    [
        ("in.mkv", "srt", "out.mkv", "subrip"),
        ("in.mkv", "srt", "out.mp4", "mov_text"),
        ("in.mkv", "ass", "out.mov", "mov_text"),
        ("in.mkv", "srt", "out.webm", "webvtt"),
        ("in.mp4", "mov_text", "out.mp4", "mov_text"),
        ("in.mp4", "mov_text", "out.mkv", "ass"),
    ],
)
def test_preserves_subtitle_text_and_timing(tmp_path, rewrite, source_name, encoder, name, expected):
    output, _ = rewrite(make_video(tmp_path / source_name, subtitles=encoder), name)
    assert read_track_codecs(output)[1] == expected
    assert read_cues(output) == CUES


def test_reports_unsupported_track(tmp_path, rewrite):
    _, result = rewrite(make_video(tmp_path / "in.mkv", subtitles="srt"), "out.avi")
    assert result.notes == ["Tracks not carried: 1 (subtitle, subrip)."]


def test_drops_cover_art_and_preserves_fonts(tmp_path, rewrite):
    cover = make_video(tmp_path / "cover.mjpeg", count=1, codec="mjpeg", pix_fmt="yuvj420p")
    with av.open(make_video(tmp_path / "plain.mkv")) as plain, av.open(tmp_path / "in.mkv", "w") as source:
        video = source.add_stream_from_template(plain.streams.video[0], opaque=True)
        source.add_attachment("cover.jpg", "image/jpeg", cover.read_bytes())
        source.add_attachment("sans.ttf", "font/ttf", b"glyphs")
        for packet in plain.demux():
            if packet.size:
                packet.stream = video
                source.mux(packet)
    output, result = rewrite(tmp_path / "in.mkv", "out.mkv")
    assert (result.frames, result.notes) == (12, ["Tracks not carried: 1 (cover art, mjpeg)."])
    with av.open(output) as file:
        assert file.streams.attachments[0].data == b"glyphs"


@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv"])
@pytest.mark.parametrize(
    "extra", [{}, {"com.apple.quicktime.model": "iPhone", "com.android.capture.fps": "240.000000"}]
)
def test_preserves_tags_chapters_and_timecode(tmp_path, rewrite, name, extra):
    tags = {"creation_time": "2021-03-04T05:06:07.000000Z", "title": "Été", "location": "+48.8577+002.2950/", **extra}
    source = make_video(
        tmp_path / "in.mov",
        tags=tags,
        video_tags={"timecode": "01:02:03:04"},
        chapters=["One", "Two"],
        muxer_options={"movflags": "use_metadata_tags"},
    )
    output, result = rewrite(source, name)
    assert result.notes == []
    with av.open(output) as file:
        assert tags.items() <= {key.lower(): value for key, value in file.metadata.items()}.items()
        assert [chapter["metadata"]["title"] for chapter in file.chapters()] == ["One", "Two"]
        assert "01:02:03:04" in file.streams.video[0].metadata.values()


@pytest.mark.parametrize("name", ["out.mp4", "out.mov"])
def test_container_specific_tags_are_not_duplicated(tmp_path, rewrite, name):
    tags = {"make": "DJI", "model": "Mini", "composer": "Satie", "track": "3", "keywords": "sea"}
    output, _ = rewrite(make_video(tmp_path / "in.mkv", count=1, tags=tags), name)
    with av.open(output) as file:
        assert tags.items() <= {key.lower(): value for key, value in file.metadata.items()}.items()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("out.mp4", {"name": "Wide", "language": "deu"}),
        ("out.mov", {"name": "Wide", "language": "ger"}),
        ("out.mkv", {"title": "Wide", "language": "deu"}),
    ],
)
def test_preserves_track_title_and_language(tmp_path, rewrite, name, expected):
    output, _ = rewrite(make_video(tmp_path / "in.mp4", count=1, video_tags={"title": "Wide", "language": "deu"}), name)
    with av.open(output) as file:
        assert expected.items() <= file.streams.video[0].metadata.items()
