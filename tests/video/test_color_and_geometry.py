"""Color, size and orientation."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from nndvs.errors import NndvsError
from nndvs.video import probe, read_frames, to_rgb, write_video
from tests.video.media import decode_frames, make_numbered_frame, make_video, read_frame_numbers, read_track_codecs

PATCHES = np.array([[[0, 0, 0], [255, 255, 255], [190, 40, 50]], [[40, 180, 70], [30, 60, 200], [220, 200, 40]]])
CHART = PATCHES.astype(np.uint8).repeat(32, 0).repeat(32, 1)
BT601 = {"colorspace": 6, "color_primaries": 6, "color_trc": 6, "color_range": 1}
BT709_FULL = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 2}
HLG = {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "color_range": 1}
PQ = HLG | {"color_trc": 16}


def sample_patch_centers(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    return image[height // 4 :: height // 2, width // 6 :: width // 3].astype(int)


def make_chart(path, pix_fmt, tags, codec="ffv1", **options):
    frame = av.VideoFrame.from_ndarray(CHART, "rgb24").reformat(
        format=pix_fmt, dst_colorspace=tags["colorspace"], dst_color_range=tags["color_range"]
    )
    return make_video(path, frames=[frame] * 3, codec=codec, pix_fmt=pix_fmt, **tags, **options)


def read_displayed_frame(path) -> np.ndarray:
    """Return the first frame with its display matrix applied."""
    frame = decode_frames(path)[0]
    data = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d, *_ = (1, 0, 0, 0, 1) if data is None else struct.unpack("9i", bytes(data))
    rgb = frame.to_ndarray(format="rgb24")
    return (rgb if a else rgb.transpose(1, 0, 2))[:: np.sign(b + d), :: np.sign(a + c)].astype(int)


@pytest.mark.parametrize(
    ("pix_fmt", "tags", "name", "codec"),
    [
        ("yuv420p", BT601, "out.mp4", "h264"),
        ("yuv420p", BT709_FULL, "out.mov", "h264"),
        ("yuv422p", BT709_FULL, "out.mp4", "h264"),
        ("yuv444p", BT601, "out.mkv", "h264"),
        ("yuv420p", BT709_FULL, "out.webm", "vp9"),
        ("yuv420p10le", HLG, "out.mp4", "hevc"),
        ("yuv422p10le", PQ, "out.mov", "hevc"),
        ("yuv444p12le", BT709_FULL, "out.mkv", "hevc"),
        ("yuv420p10le", HLG, "out.webm", "av1"),
    ],
)
def test_color_chart_is_within_one_level(tmp_path, rewrite, pix_fmt, tags, name, codec):
    source = make_chart(tmp_path / "in.mkv", pix_fmt, tags)
    output, result = rewrite(source, name)
    assert (read_track_codecs(output), result.notes) == ([codec], [])
    frame = decode_frames(output)[0]
    assert frame.format.name.replace("yuvj", "yuv") == pix_fmt
    assert {tag: getattr(frame, tag) for tag in tags} == tags
    for before, after in zip(read_frames(source), read_frames(output), strict=True):
        one_level = 1 << (before.bit_depth - 8)
        for old, new in zip(before.planes, after.planes, strict=True):
            assert np.abs(sample_patch_centers(old) - sample_patch_centers(new)).max() <= one_level
    assert np.abs(sample_patch_centers(to_rgb(before)) - PATCHES).max() <= 2


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "tags"),
    [
        ("png", "rgb24", BT709_FULL | {"colorspace": 0}),
        ("mjpeg", "yuvj422p", BT601 | {"color_range": 2}),
        ("ffv1", "yuv411p", BT709_FULL),
        ("ffv1", "yuva420p", BT601),
        ("ffv1", "yuv444p16le", BT709_FULL),
    ],
)
def test_other_pixel_formats_preserve_colors(tmp_path, rewrite, codec, pix_fmt, tags):
    if pix_fmt == "rgb24":
        source = make_video(tmp_path / "in.mov", frames=[CHART] * 2, codec=codec, pix_fmt=pix_fmt)
    else:
        source = make_chart(tmp_path / "in.mkv", pix_fmt, tags, codec)
    output, _ = rewrite(source, crf=4)
    assert np.abs(sample_patch_centers(to_rgb(next(read_frames(output)))) - PATCHES).max() <= 2


def test_full_width_chroma_is_not_subsampled(tmp_path, rewrite):
    output, _ = rewrite(make_chart(tmp_path / "in.mkv", "yuv440p", BT601))
    assert decode_frames(output)[0].format.name == "yuv444p"


def test_gray_video_gets_neutral_chroma(tmp_path, rewrite):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16).repeat(2, 0).repeat(2, 1)
    frames = [av.VideoFrame.from_ndarray(ramp, "gray")]
    output, _ = rewrite(make_video(tmp_path / "in.mkv", frames=frames, codec="ffv1", pix_fmt="gray"), crf=0)
    assert np.abs(to_rgb(next(read_frames(output))) - ramp[..., None].astype(int)).max() <= 1


def test_reduced_bit_depth_is_noted_and_preserves_colors(tmp_path, rewrite):
    output, result = rewrite(make_chart(tmp_path / "in.mkv", "yuv420p10le", BT709_FULL), codec="vp9", crf=4)
    assert result.notes == ["The vp9 encoder has no 10-bit 4:2:0, so the video is 8-bit 4:2:0."]
    assert np.abs(sample_patch_centers(to_rgb(next(read_frames(output)))) - PATCHES).max() <= 2


@pytest.mark.parametrize("codec", ["hevc", "h264", "av1"])
def test_preserves_hdr_metadata(tmp_path, rewrite, codec):
    mastering = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=900,300"
    options = {"x265-params": f"log-level=none:{mastering}"}
    output, _ = rewrite(make_chart(tmp_path / "in.mp4", "yuv420p10le", PQ, "libx265", options=options), codec=codec)
    side_data = decode_frames(output)[0].side_data
    terms = np.frombuffer(side_data["MASTERING_DISPLAY_METADATA"], np.int32)[:20]
    expected = [0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329, 0.005, 1000]
    assert terms[::2] / terms[1::2] == pytest.approx(expected, abs=1e-4)
    assert struct.unpack("2I", bytes(side_data["CONTENT_LIGHT_LEVEL"])) == (900, 300)


def test_hevc_output_has_hvc1_tag_and_faststart(tmp_path, rewrite):
    output, _ = rewrite(make_video(tmp_path / "in.mkv", codec="libx265", count=3))
    data = output.read_bytes()
    assert data.index(b"moov") < data.index(b"hvc1") < data.index(b"mdat")


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_preserves_orientation_and_comparison_order(tmp_path, rewrite, name, degrees, mirrored):
    source = make_video(tmp_path / "in.mp4", frames=[CHART] * 2, rotation=(degrees, mirrored))
    before = read_displayed_frame(source)
    assert np.abs(read_displayed_frame(rewrite(source, name, crf=0)[0]) - before).max() <= 1

    def fill_black(frames):
        for frame in frames:
            yield tuple(np.full_like(plane, level) for plane, level in zip(frame.planes, [16, 128, 128], strict=True))

    comparison = read_displayed_frame(rewrite(source, f"both-{name}", fill_black, compare=True, crf=0)[0])
    assert np.abs(comparison - np.hstack([before, np.zeros_like(before)])).max() <= 1


def test_rejects_rotation_in_unsupported_container(tmp_path, rewrite):
    with pytest.raises(NndvsError, match=r"rotation.*\.mp4"):
        rewrite(make_video(tmp_path / "in.mp4", rotation=(90, False)), "out.avi")


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.webm"])
def test_preserves_pixel_aspect(tmp_path, rewrite, name):
    output, _ = rewrite(make_video(tmp_path / "in.mp4", sample_aspect_ratio=Fraction(4, 3)), name)
    assert next(read_frames(output)).pixel_aspect == pytest.approx(
        4 / 3, abs=0.5 / 64
    )  # Matroska rounds the display size.


@pytest.mark.parametrize(
    ("pix_fmt", "codec", "size"),
    [
        ("yuv420p", "h264", (64, 48)),
        ("yuv422p", "h264", (64, 49)),
        ("yuv444p", "h264", (65, 49)),
        ("yuv420p", "hevc", (64, 48)),
        ("yuv420p", "vp9", (65, 49)),
        ("yuv420p", "av1", (65, 49)),
    ],
)
def test_odd_size_is_never_scaled(tmp_path, rewrite, pix_fmt, codec, size):
    source = make_video(tmp_path / "in.mkv", frames=[make_numbered_frame(1, 65, 49)], codec="ffv1", pix_fmt=pix_fmt)
    output, result = rewrite(source, codec=codec, crf=0)
    before, after = (next(read_frames(path)).planes[0].astype(int) for path in (source, output))
    assert after.shape[::-1] == size
    assert np.abs(after - before[: size[1], : size[0]]).mean() < 2
    assert bool(result.notes) == (size != (65, 49))


def test_applies_clean_aperture(tmp_path, rewrite):
    data = make_video(tmp_path / "uncropped.mov", frames=[CHART] * 2).read_bytes()
    aperture = struct.pack(">I4s8i", 40, b"clap", 32, 1, 64, 1, 0, 1, 0, 1)
    movie = bytearray(data)
    for box in [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"]:
        start = data.index(box, data.rindex(b"moov")) - 4
        struct.pack_into(">I", movie, start, struct.unpack_from(">I", data, start)[0] + len(aperture))
    start = data.rindex(b"avcC") - 4
    (tmp_path / "in.mov").write_bytes(movie[:start] + aperture + movie[start:])
    output, _ = rewrite(tmp_path / "in.mov", crf=0)
    assert np.array_equal(read_displayed_frame(output), read_displayed_frame(tmp_path / "uncropped.mov")[:, 32:64])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("in.mp4", {"options": {"x264-params": "tff=1"}}),
        ("in.mov", {"codec": "qtrle", "pix_fmt": "rgb24", "field_order": 2}),  # Signaled only in the container.
    ],
)
def test_deinterlaces(tmp_path, rewrite, name, flags):
    frames = [np.zeros((48, 128, 3), np.uint8) for _ in range(6)]
    for field in range(12):
        frames[field // 2][field % 2 :: 2, 8 * field : 8 * field + 24] = 255
    source = make_video(tmp_path / name, frames=frames, **flags)
    output, result = rewrite(source)

    def measure_combing(frame):
        return np.abs(np.diff(frame.to_ndarray(format="gray").astype(int), axis=0)).mean()

    assert min(map(measure_combing, decode_frames(source))) > 20
    assert max(map(measure_combing, decode_frames(output))) < 2
    assert [(frame.time, frame.interlaced_frame) for frame in decode_frames(output)] == [
        (frame.time, False) for frame in decode_frames(source)
    ]
    assert decode_frames(output)[-1].duration * decode_frames(output)[-1].time_base == Fraction(1, 25)
    assert "deinterlaced" in result.notes[0]


def test_size_change_is_scaled_to_first_size(tmp_path, rewrite):
    sizes = [(96, 64), (48, 32), (32, 64), (96, 64)]
    parts = [
        make_video(tmp_path / f"{index}.h264", frames=[np.full((height, width, 3), 200, np.uint8)] * 2).read_bytes()
        for index, (width, height) in enumerate(sizes)
    ]
    (tmp_path / "in.h264").write_bytes(b"".join(parts))
    output, result = rewrite(tmp_path / "in.h264")
    bright_pixel_counts = [(frame.to_ndarray(format="gray") > 100).sum() for frame in decode_frames(output)]
    assert bright_pixel_counts == [96 * 64] * 4 + [32 * 64] * 2 + [96 * 64] * 2
    assert result.notes == ["The frame size changes mid-stream. Every frame was scaled to fit 96x64."]


def test_generated_frames_round_trip(tmp_path):
    write_video(tmp_path / "chart.mp4", [np.pad(CHART, ((0, 1), (0, 1), (0, 0)))] * 2, 30)
    assert np.abs(sample_patch_centers(to_rgb(next(read_frames(tmp_path / "chart.mp4")))) - PATCHES).max() <= 2
    write_video(tmp_path / "count.mp4", map(make_numbered_frame, range(5)), 30000 / 1001)
    assert read_frame_numbers(tmp_path / "count.mp4") == list(range(5))
    info = probe(tmp_path / "count.mp4")
    assert (info.width, info.height, info.fps, info.frame_count) == (64, 48, 30000 / 1001, 5)
