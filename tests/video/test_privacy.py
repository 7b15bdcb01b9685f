"""`strip_metadata` leaves no location, device or time anywhere in the output's bytes."""

import av
import pytest

from nndvs.video.encoders import EncoderSettings
from nndvs.video.rewrite import RewriteOptions, open_rewriter
from tests.video import media
from tests.video.media import copy_planes, decode_frames, make_video, read_cues, read_track_codecs

SECRET = "Secret"
TAGS = {
    "location": "+48.8584+002.2945/",
    "creation_time": "2024-05-06T07:08:09.000000Z",
    "title": SECRET,
    "comment": SECRET,
    "com.apple.quicktime.model": SECRET,
}


def strip_video(source, suffix, *, strip_metadata=True):
    output = source.with_name(f"out{suffix}")
    options = RewriteOptions(EncoderSettings(18, "ultrafast"), force=True, strip_metadata=strip_metadata)
    with open_rewriter(source, output, options) as rewriter:
        return output, rewriter.write(copy_planes)


def list_tag_keys(path):
    with av.open(path) as file:
        return {key.lower() for item in (file, *file.streams) for key in item.metadata}


@pytest.mark.parametrize("name", ["in.mov", "in.mkv"])
@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".3gp"])
def test_removes_tags_and_keeps_playback_data(tmp_path, name, suffix):
    source = make_video(
        tmp_path / name,
        count=15,
        audio=["aac"],
        subtitles="mov_text" if name == "in.mov" else "ass",
        chapters=[SECRET],
        rotation=(90, False),
        tags=TAGS,
        video_tags={"handler_name": SECRET, "title": SECRET, "timecode": "07:08:09:10"},
        muxer_options={"movflags": "use_metadata_tags"} if name == "in.mov" else None,
        options={"x264-params": "colorprim=bt2020"},
    )
    assert SECRET.encode() in strip_video(source, suffix, strip_metadata=False)[0].read_bytes()
    output, result = strip_video(source, suffix)
    assert not any(text.encode() in output.read_bytes() for text in (SECRET, "48.8584", "apple", "tmcd", "loci"))
    assert not list_tag_keys(output) & {"creation_time", "location", "timecode", "title"}
    assert not any(note.startswith("Tags") for note in result.notes)
    frame = decode_frames(output)[0]
    assert (frame.rotation, frame.color_primaries) == (90, 9)
    assert [text for _, _, text in read_cues(output)] == ["Bonjour", "déjà vu"]
    with av.open(output) as file:
        assert file.streams.audio[0].language == "eng"
        assert [chapter["metadata"]["title"] for chapter in file.chapters()] == ["Chapter 1"]


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("F/2.8, SS 160, ISO 100, GPS (2.2945, 48.8584, 18)", False),
        ("[latitude: 48.85] [longitude: 2.29]", False),
        ("$GPRMC,070809,A", False),
        ("48.858, -2.294", False),
        ("2024/05/06", False),
        ("07:08:09", False),
        (r"{\pos(10.12345,20)}It costs 3.50 at 10:30, and the GPS is off.", True),
    ],
)
@pytest.mark.parametrize(("name", "codec"), [("in.mp4", "mov_text"), ("in.mkv", "ass")])
def test_removes_telemetry_subtitles(tmp_path, monkeypatch, name, codec, text, is_kept):
    monkeypatch.setattr(media, "CUES", [(0, 0.04, "Hello"), (0.04, 0.04, text)])
    output, result = strip_video(make_video(tmp_path / name, count=3, subtitles=codec), ".mkv")
    assert read_track_codecs(output) == (["h264", "ass"] if is_kept else ["h264"])
    assert any(note.startswith("Tracks stripped") for note in result.notes) != is_kept


def test_removes_attachments_sei_and_subtitle_header_but_keeps_fonts(tmp_path):
    source = tmp_path / "in.mkv"
    with av.open(make_video(tmp_path / "a.mkv", subtitles="ass")) as original, av.open(source, "w") as file:
        streams = [file.add_stream_from_template(stream) for stream in original.streams]
        header = original.streams.subtitles[0].codec_context.extradata
        streams[1].codec_context.extradata = header.replace(b"ScriptType", b"Title: Secret\nScriptType")
        file.add_attachment("Secret.gpx", "application/gpx+xml", b"Secret")
        file.add_attachment("Secret.webp", "image/webp", b"Secret")
        file.add_attachment("sans.ttf", "font/ttf", b"glyphs").metadata["title"] = SECRET
        for packet in original.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                file.mux(packet)
    data = source.read_bytes()
    assert b"Title: Secret" in data and b"x264 - core" in data
    source.write_bytes(data.replace(b"x264 - core", b"Secret core"))  # This is in a user data SEI message.
    output, _ = strip_video(source, ".mkv")
    assert SECRET.encode() not in output.read_bytes()
    assert b"Style: Default" in output.read_bytes()
    with av.open(output) as file:
        assert [attachment.data for attachment in file.streams.attachments] == [b"glyphs"]


@pytest.mark.parametrize("suffix", [".mkv", ".webm"])
def test_removes_webvtt_cue_identifiers(tmp_path, suffix):
    subtitles = tmp_path / "in.vtt"
    subtitles.write_text(f"WEBVTT\n\n{SECRET} 2024-05-06\n00:00.040 --> 00:00.080\nHello\n")
    source = tmp_path / "in.mkv"
    video = make_video(tmp_path / "a.mkv", count=3)
    with av.open(video) as video_file, av.open(subtitles) as subtitle_file, av.open(source, "w") as output_file:
        streams = {file: output_file.add_stream_from_template(file.streams[0]) for file in (video_file, subtitle_file)}
        for file, stream in streams.items():
            for packet in file.demux():
                if packet.size:
                    packet.stream = stream
                    output_file.mux(packet)
    assert SECRET.encode() in strip_video(source, suffix, strip_metadata=False)[0].read_bytes()
    output, _ = strip_video(source, suffix)
    assert SECRET.encode() not in output.read_bytes()
    assert read_cues(output) == [(0.04, 0.04, "Hello")]
