"""360-degree and stereo video is rejected, and video that declares a flat projection is accepted."""

import pytest

from nndvs.errors import NndvsError
from nndvs.jobs.stabilize import stabilize_file
from nndvs.video.quicktime import build_box
from tests.video.media import insert_box, make_video

SAMPLE_ENTRY = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1")
SPHERICAL_XML = (
    "<rdf:SphericalVideo><GSpherical:Spherical>true</GSpherical:Spherical>"
    "<GSpherical:Stitched>true</GSpherical:Stitched><GSpherical:StitchingSoftware>x</GSpherical:StitchingSoftware>"
    "<GSpherical:ProjectionType>equirectangular</GSpherical:ProjectionType></rdf:SphericalVideo>"
)
SPHERICAL_UUID = bytes.fromhex("ffcc8263f8554a938814587a02521fdd")


def build_spherical_box(projection_box):
    projection = build_box(b"proj", build_box(b"prhd", bytes(16)), projection_box)
    return build_box(b"sv3d", build_box(b"svhd", bytes(5)), projection)


def build_apple_projection_box(projection):
    return build_box(b"vexu", build_box(b"proj", build_box(b"prji", bytes(4), projection)))


def build_apple_eyes_box(eye_flags):
    return build_box(b"vexu", build_box(b"eyes", build_box(b"stri", bytes(4), bytes([eye_flags]))))


def assert_rejected(source, reason):
    files_before = set(source.parent.iterdir())
    with pytest.raises(NndvsError, match=f"{reason}.*Export a flat 2D view"):
        stabilize_file(source, source.with_name("out.mp4"), mode="live")
    assert set(source.parent.iterdir()) == files_before


@pytest.mark.parametrize(
    ("box", "reason"),
    [
        (build_spherical_box(build_box(b"equi", bytes(20))), "equirectangular"),
        (build_spherical_box(build_box(b"cbmp", bytes(12))), "cubemap"),
        (build_apple_projection_box(b"hequ"), "half equirectangular"),
        (build_apple_projection_box(b"fish"), "fisheye"),
        (build_box(b"st3d", bytes(4), b"\1"), "top and bottom"),
        (build_box(b"st3d", bytes(4), b"\2"), "side by side"),
        (build_apple_eyes_box(3), "two views"),
    ],
    ids=lambda value: value if isinstance(value, str) else "box",
)
def test_rejects_mp4_projection_boxes(tmp_path, box, reason):
    assert_rejected(insert_box(make_video(tmp_path / "in.mp4", count=2), SAMPLE_ENTRY, box), reason)


def test_rejects_spherical_v1_xml(tmp_path):
    box = build_box(b"uuid", SPHERICAL_UUID, SPHERICAL_XML.encode())
    assert_rejected(insert_box(make_video(tmp_path / "in.mp4", count=2), SAMPLE_ENTRY[:2], box), "360-degree")
    assert_rejected(make_video(tmp_path / "in.mkv", count=2, video_tags={"spherical-video": SPHERICAL_XML}), "360")


@pytest.mark.parametrize("stereo_mode", ["left_right", "bottom_top", "block_lr", "anaglyph_cyan_red"])
def test_rejects_matroska_stereo_mode(tmp_path, stereo_mode):
    assert_rejected(make_video(tmp_path / "in.mkv", count=2, video_tags={"stereo_mode": stereo_mode}), "stereo 3D")


@pytest.mark.parametrize("flat_frame_count", [0, 4])
def test_rejects_frame_packing_sei_at_any_frame(tmp_path, flat_frame_count):
    source = make_video(tmp_path / "in.h264", count=2, options={"x264-params": "frame-packing=3"})
    if flat_frame_count:
        source.write_bytes(
            make_video(tmp_path / "flat.h264", count=flat_frame_count).read_bytes() + source.read_bytes()
        )
    assert_rejected(source, "side by side")


@pytest.mark.parametrize(
    "box",
    [
        build_box(b"st3d", bytes(5)),
        build_apple_projection_box(b"rect"),
        build_apple_eyes_box(0),
        build_apple_eyes_box(1),
        build_box(b"hfov", (65_000).to_bytes(4)),
    ],
    ids=["mono", "rectilinear", "no_eyes", "left_eye", "field_of_view"],
)
def test_flat_mp4_is_accepted(tmp_path, rewrite, box):
    source = insert_box(make_video(tmp_path / "in.mp4", count=2), SAMPLE_ENTRY, box)
    _, result = rewrite(source, require_flat=True)
    assert (result.frames, result.notes) == (2, [])


def test_mono_matroska_with_2d_frame_packing_is_accepted(tmp_path, rewrite):
    options = {"x264-params": "frame-packing=6"}
    source = make_video(tmp_path / "in.mkv", count=2, options=options, video_tags={"stereo_mode": "mono"})
    assert rewrite(source, require_flat=True)[1].frames == 2


def test_rewrite_video_reports_dropped_projection(tmp_path, rewrite):
    source = make_video(tmp_path / "in.mp4", count=2, options={"x264-params": "frame-packing=4"})
    assert rewrite(source)[1].notes == ["Not carried: the metadata of stereo 3D video (top and bottom)."]
