"""Keyed tags keep their data types, and dropped tags are reported."""

import struct

import av
import pytest

from nndvs.video.quicktime import build_box
from tests.video.media import insert_box, make_video

PLAYBACK_INTENT = "com.apple.quicktime.full-frame-rate-playback-intent"
# Key, QuickTime's well-known type, and value.
TYPED_ITEMS = [
    (PLAYBACK_INTENT, 21, (1).to_bytes(8)),
    ("com.example.unsigned", 22, b"\xc8"),
    ("com.example.float32", 23, struct.pack(">f", 1e-9)),
    ("com.example.float64", 24, struct.pack(">d", 0.1)),
    ("com.example.point", 70, struct.pack(">2f", 1, 2)),
    ("com.example.numeric-text", 1, b"1"),
]


def build_data_box(data_type, value):
    return build_box(b"data", struct.pack(">II", data_type, 0), value)


def build_meta_box(items):
    keys = build_box(b"keys", len(items).to_bytes(8), *(build_box(b"mdta", key.encode()) for key, *_ in items))
    values = [build_box(index.to_bytes(4), build_data_box(*item[1:])) for index, item in enumerate(items, 1)]
    return build_box(b"meta", build_box(b"hdlr", bytes(8), b"mdta", bytes(14)), keys, build_box(b"ilst", *values))


def get_dropped_tags(result):
    notes = [note for note in result.notes if note.startswith("Tags not carried")]
    return {name for note in notes for name in note.partition(": ")[2].removesuffix(".").split(", ")}


@pytest.fixture
def typed_source(tmp_path):
    return insert_box(make_video(tmp_path / "in.mov", count=2), [b"moov"], build_meta_box(TYPED_ITEMS))


@pytest.mark.parametrize("name", ["out.mov", "out.mp4"])
def test_keyed_items_keep_type_and_value(typed_source, rewrite, name):
    output, result = rewrite(typed_source, name)
    assert result.notes == []
    for _, data_type, value in TYPED_ITEMS:
        assert build_data_box(data_type, value) in output.read_bytes()
    with av.open(typed_source) as before, av.open(output) as after:
        for key, *_ in TYPED_ITEMS:
            assert after.metadata.get(key) == before.metadata.get(key)


def test_playback_intent_from_matroska_is_integer(tmp_path, rewrite):
    output, _ = rewrite(make_video(tmp_path / "in.mkv", count=1, tags={PLAYBACK_INTENT: "1"}), "out.mov")
    assert build_data_box(21, b"\1") in output.read_bytes()


def test_items_with_no_text_form_are_reported(typed_source, rewrite):
    assert "com.example.point" in get_dropped_tags(rewrite(typed_source, "out.mkv")[1])


def test_track_level_items_are_reported(tmp_path, rewrite):
    box = build_meta_box([("com.apple.quicktime.camera.lens_model", 1, b"wide")])
    source = insert_box(make_video(tmp_path / "in.mov", count=1), [b"moov", b"trak"], box)
    assert get_dropped_tags(rewrite(source, "out.mov")[1]) == {"com.apple.quicktime.camera.lens_model of a track"}


@pytest.mark.parametrize(
    ("name", "expected_tags"),
    [
        ("out.ts", {"title", "creation_time", "location", "com.example.model", "chapters"}),
        ("out.avi", {"creation_time", "location", "com.example.model", "language of track 0", "chapters"}),
        ("out.3gp", {"com.example.model"}),
        ("out.mp4", set()),
        ("out.mov", set()),
        ("out.mkv", set()),
        ("out.webm", set()),
    ],
)
def test_dropped_tags_are_reported(tmp_path, rewrite, name, expected_tags):
    tags = {"title": "Sea", "creation_time": "2021-03-04T05:06:07.000000Z", "location": "+48.8577+002.2950/"}
    source = make_video(
        tmp_path / "in.mov",
        tags=tags | {"com.example.model": "Phone"},
        audio=["aac"],
        chapters=["One", "Two"],
        muxer_options={"movflags": "use_metadata_tags"},
    )
    assert get_dropped_tags(rewrite(source, name)[1]) == expected_tags


def test_3gp_asset_tags_are_written_and_not_reported(tmp_path, rewrite):
    tags = {key: f"<{key}>" for key in ["album", "artist", "author", "comment", "copyright", "genre", "title"]}
    output, result = rewrite(make_video(tmp_path / "in.mkv", count=1, tags=tags), "out.3gp")
    assert get_dropped_tags(result) == set()
    assert all(value.encode() in output.read_bytes() for value in tags.values())


def test_dropped_track_tag_is_reported(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mkv", count=1, video_tags={"lens": "wide"})
    assert rewrite(source)[1].notes == ["Tags not carried into mp4: lens of track 0."]
