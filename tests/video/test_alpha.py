"""Transparency is preserved, rejected, or dropped on request."""

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from nndvs.cli.main import app
from nndvs.errors import NndvsError
from nndvs.jobs.stabilize import stabilize_file
from nndvs.synthetic.clip import generate_frames
from tests.video.media import decode_frames, make_numbered_frame, make_video, read_track_codecs

# File name, encoder and pixel format.
SOURCES = [
    ("vp8.webm", "libvpx", "yuva420p"),
    ("vp9.mkv", "libvpx-vp9", "yuva420p"),
    ("prores.mov", "prores_ks", "yuva444p10le"),
    ("png.mov", "png", "rgba"),
    ("gray.mov", "png", "ya16be"),
    ("qtrle.mov", "qtrle", "argb"),
    ("ffv1.mkv", "ffv1", "yuva420p16le"),
    ("palette.gif", "gif", "pal8"),
    ("palette.apng", "apng", "pal8"),
]


def make_alpha_video(directory, name, codec, pix_fmt, transparent_indices=range(3)):
    """Three frames. In those of `transparent_indices`, the left half is transparent."""
    frames = []
    for index in range(3):
        alpha = np.full((48, 64), 255, np.uint8)
        alpha[:, :32] = 0 if index in transparent_indices else 255
        if pix_fmt == "pal8":
            palette = np.full((256, 4), 255, np.uint8)
            palette[0] = 0
            frames.append(av.VideoFrame.from_ndarray((alpha, palette), "pal8"))
        else:
            frames.append(av.VideoFrame.from_ndarray(np.dstack([make_numbered_frame(index), alpha]), "rgba"))
    options = {"auto-alt-ref": "0"} if codec == "libvpx" else {}
    return make_video(directory / name, frames=frames, codec=codec, pix_fmt=pix_fmt, options=options)


def decode_rgba(path):
    with av.open(path) as file:
        video = file.streams.video[0]
        decoder = av.CodecContext.create("libvpx-vp9", "r") if video.name == "vp9" else video.codec_context
        return np.array(
            [frame.to_ndarray(format="rgba") for packet in file.demux(video) for frame in decoder.decode(packet)]
        )


@pytest.mark.parametrize("output_name", ["out.mov", "out.mkv", "out.webm", "out.avi"])
@pytest.mark.parametrize("source_format", SOURCES, ids=lambda source_format: source_format[0])
def test_preserves_transparency(tmp_path, rewrite, source_format, output_name):
    output, result = rewrite(make_alpha_video(tmp_path, *source_format), output_name)
    alpha = decode_rgba(output)[..., 3]
    assert (len(alpha), result.missing) == (3, None)
    assert alpha[..., :28].max() <= 2
    assert alpha[..., 36:].min() >= 253


@pytest.mark.parametrize("source_format", SOURCES, ids=lambda source_format: source_format[0])
def test_opaque_alpha_needs_no_option(tmp_path, rewrite, source_format):
    output, result = rewrite(make_alpha_video(tmp_path, *source_format, transparent_indices=[]))
    assert read_track_codecs(output)[0] in ("h264", "hevc")
    assert not any("alpha" in note for note in result.notes)


@pytest.mark.parametrize("source_format", SOURCES[:7], ids=lambda source_format: source_format[0])
def test_late_transparency_is_rejected_preserved_or_dropped(tmp_path, rewrite, source_format):
    source = make_alpha_video(tmp_path, *source_format, transparent_indices=[2])
    with pytest.raises(NndvsError, match=r"transparency, which mp4 cannot store.*\.mov.*--drop-alpha"):
        rewrite(source)
    assert list(tmp_path.iterdir()) == [source]
    assert (decode_rgba(rewrite(source, "out.mov")[0])[:, 24, 8, 3] > 127).tolist() == [True, True, False]
    output, result = rewrite(source, "dropped.mov", drop_alpha=True)
    assert "The alpha channel was not carried." in result.notes
    assert decode_rgba(output)[..., 3].min() == 255


def test_batch_rejects_transparency_without_drop_alpha(tmp_path):
    (input_directory := tmp_path / "in").mkdir()
    make_alpha_video(input_directory, "in.mov", "png", "rgba").chmod(0o600)
    arguments = [
        "batch",
        str(input_directory),
        "-o",
        str(tmp_path / "out"),
        "--mode",
        "live",
        "--codec",
        "h264",
        "--json",
    ]
    rejected = CliRunner().invoke(app, arguments)
    assert rejected.exit_code == 1
    assert "--drop-alpha" in rejected.stdout
    assert CliRunner().invoke(app, [*arguments, "--drop-alpha"]).exit_code == 0
    assert (tmp_path / "out/in.mov").stat().st_mode & 0o777 == 0o600


def test_rejects_codec_without_alpha(tmp_path, rewrite):
    with pytest.raises(NndvsError, match=r"h264 encoder cannot store\. Omit --codec"):
        rewrite(make_alpha_video(tmp_path, *SOURCES[3]), "out.mkv", codec="h264")


def test_rejects_undeclared_alpha_channel(tmp_path, rewrite):
    opaque = make_video(tmp_path / "opaque.mov", count=3, codec="png", pix_fmt="rgb24")
    transparent = make_alpha_video(tmp_path, *SOURCES[3])
    with av.open(opaque) as first, av.open(transparent) as second, av.open(tmp_path / "in.mov", "w") as output:
        stream = output.add_stream_from_template(first.streams.video[0])
        for index, packet in enumerate(packet for file in (first, second) for packet in file.demux() if packet.size):
            packet.stream = stream
            packet.pts = packet.dts = index * packet.duration
            output.mux(packet)
    with pytest.raises(NndvsError, match=r"gains an alpha channel at 0\.12 s.*--drop-alpha"):
        rewrite(tmp_path / "in.mov")
    assert not (tmp_path / "out.mp4").exists()


@pytest.mark.parametrize("output_name", ["out.mov", "out.mkv", "out.webm"])
@pytest.mark.parametrize("color_range", [1, 2])
def test_preserves_color_and_partial_alpha_at_odd_size(tmp_path, rewrite, output_name, color_range):
    rgba = np.full((49, 65, 4), (200, 40, 90, 100), np.uint8)
    frame = av.VideoFrame.from_ndarray(rgba, "rgba").reformat(
        format="yuva444p", dst_colorspace="ITU709", dst_color_range=color_range
    )
    tags = {"color_range": color_range, "colorspace": 1, "color_primaries": 1, "color_trc": 1}
    source = make_video(tmp_path / "in.mkv", frames=[frame], codec="ffv1", pix_fmt="yuva444p", **tags)
    output, _ = rewrite(source, output_name, crf=4)
    assert np.abs(decode_rgba(output)[0] - rgba.astype(int)).max() <= 3
    assert decode_frames(output)[0].color_primaries == 1


def test_comparison_has_alpha_in_both_halves(tmp_path, rewrite):
    output, _ = rewrite(make_alpha_video(tmp_path, *SOURCES[3]), "out.mkv", compare=True)
    assert decode_rgba(output)[0, 24, 16::32, 3].tolist() == [0, 255, 0, 255]


@pytest.mark.parametrize("mode", ["live", "buffered", "offline", "rgb"])
def test_alpha_is_warped_with_frame(tmp_path, mode):
    """The source's alpha equals its gray level, so the output's must too."""
    grays = [cv2.resize(rgb[..., 1], (160, 90), interpolation=cv2.INTER_AREA) for rgb in generate_frames(10, seed=0)]
    frames = [av.VideoFrame.from_ndarray(np.dstack([gray] * 4), "rgba") for gray in grays]
    source = make_video(tmp_path / "in.mov", frames=frames, codec="png", pix_fmt="rgba")
    stabilize_file(source, tmp_path / "out.mkv", mode=mode)
    rgba = decode_rgba(tmp_path / "out.mkv").astype(int)
    assert np.abs(rgba[..., 3] - rgba[..., 1]).mean() < 1
    assert np.abs(rgba[..., 3] - grays).mean() > 3
