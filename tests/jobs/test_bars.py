"""Letterbox and pillarbox bars are detected, and stay unchanged while the image inside them is stabilized."""

from functools import cache

import av
import cv2
import numpy as np
import pytest

from nndvs.jobs.bar_detection import detect_active_area, may_have_bars
from nndvs.jobs.stabilize import stabilize_file
from nndvs.video import Frame, read_frames
from tests.scenes import compute_jitter, generate_tremor, render_frames, track_shifts
from tests.video.media import make_video

WIDTH = 320
HEIGHT = 180
FRAME_COUNT = 20
# The image's top, bottom, left and right.
LETTERBOX = (24, 156, 0, WIDTH)
PILLARBOX = (0, HEIGHT, 110, 210)
UNEQUAL_BARS = (11, 151, 37, 301)
SHAKE_PX = generate_tremor(FRAME_COUNT, fps=20)


@cache
def render_scene():
    """Return RGB frames with camera shake, and with no black pixels."""
    return 50 + np.array(render_frames(SHAKE_PX, size=(WIDTH, HEIGHT))) // 4 * 3


def get_region(bounds):
    top, bottom, left, right = bounds
    return np.s_[:, top:bottom, left:right]


def add_bars(bounds, level=0):
    frames = np.full_like(render_scene(), level)
    frames[get_region(bounds)] = render_scene()[get_region(bounds)]
    return frames


def to_frames(rgb_frames):
    chroma = np.full((HEIGHT // 2, WIDTH // 2), 128, np.uint8)
    return [Frame((rgb[..., 1], chroma, chroma), 8, 0.0, 1.0) for rgb in rgb_frames]


def detect_bounds(frames):
    area = detect_active_area(frames)
    return area and (area.rows.start, area.rows.stop, area.columns.start, area.columns.stop)


def apply_shake(mask):
    """Return the scene where `mask`, which moves with the camera, is set, and black elsewhere."""
    masks = [cv2.warpAffine(mask, np.c_[np.eye(2), -shift], (WIDTH, HEIGHT), borderMode=1) for shift in SHAKE_PX]
    return (render_scene() * np.array(masks)[..., None]).astype(np.uint8)


def draw_night_sky():
    mask = np.zeros((HEIGHT, WIDTH), np.float32)
    mask[70:] = 1
    mask[10:60:13, 5::37] = 1
    return mask


def draw_disc(radius):
    return cv2.circle(np.zeros((HEIGHT, WIDTH), np.float32), (WIDTH // 2, HEIGHT // 2), radius, 1, -1)


@pytest.mark.parametrize("bounds", [LETTERBOX, PILLARBOX, UNEQUAL_BARS, (0, 140, 0, WIDTH)])
@pytest.mark.parametrize("level", [0, 30])
def test_detects_noisy_bars(bounds, level):
    frames = add_bars(bounds, level) + np.random.default_rng(0).normal(0, 1.5, render_scene().shape)
    assert detect_bounds(to_frames(frames.clip(0, 255).astype(np.uint8))) == bounds


def test_detects_edge_along_shadows():
    frames = add_bars(LETTERBOX)
    frames[:, 130:156, :200] = 10
    assert detect_bounds(to_frames(frames)) == LETTERBOX


def test_black_foreground_is_not_bar():
    frames = add_bars(LETTERBOX)
    frames[:, 130:156, :200] = 0
    bounds = detect_bounds(to_frames(frames))
    assert bounds[1] >= LETTERBOX[1]


def test_detects_white_bars():
    assert detect_bounds(to_frames(add_bars(LETTERBOX, 255))) == LETTERBOX


@pytest.mark.parametrize(
    ("pix_fmt", "color_range"), [("yuv420p", 1), ("yuv420p", 2), ("yuv422p10le", 1), ("yuv444p10le", 2)]
)
def test_detects_compressed_bars(tmp_path, pix_fmt, color_range):
    frames = [
        av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format=pix_fmt, dst_color_range=color_range)
        for rgb in add_bars(UNEQUAL_BARS)
    ]
    source = make_video(
        tmp_path / "in.mp4", frames=frames, pix_fmt=pix_fmt, color_range=color_range, options={"crf": "30"}
    )
    assert detect_bounds(read_frames(source)) == UNEQUAL_BARS


@pytest.mark.parametrize("baseline", [174, 162])
def test_detects_bars_with_subtitles_logo_and_fade(baseline):
    frames = (add_bars(LETTERBOX) * np.linspace(-0.3, 2, FRAME_COUNT).clip(0, 1)[:, None, None, None]).astype(np.uint8)
    for index, frame in enumerate(frames):
        cv2.putText(frame, f"Subtitle number {index // 7}", (70, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255,) * 3)
        cv2.putText(frame, f"00:{index:02}", (10, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255,) * 3)
        frame[4:18, 280:310] = 200
    assert detect_bounds(to_frames(frames)) == LETTERBOX


NO_BARS = {
    "dark_scene": lambda: (render_scene() - 50) // 16,
    "fade_from_black": lambda: render_scene() * np.linspace(0, 1, FRAME_COUNT)[:, None, None, None],
    "black": lambda: render_scene() * 0,
    "night_sky": lambda: apply_shake(draw_night_sky()),
    "night_sky_from_tripod": lambda: apply_shake(draw_night_sky())[[0] * FRAME_COUNT],
    "small_subject": lambda: apply_shake(draw_disc(20)),
    "rectangular_subject": lambda: apply_shake(np.pad(np.ones((80, 160), np.float32), ((50, 50), (80, 80)))),
    "round_mask": lambda: render_scene() * draw_disc(85)[..., None],
    "clipped_round_mask": lambda: render_scene() * draw_disc(130)[..., None],
    "one_full_frame": lambda: np.concatenate([add_bars(LETTERBOX), render_scene()[:1], add_bars(LETTERBOX)]),
    "letterbox_then_pillarbox": lambda: np.concatenate([add_bars(LETTERBOX), add_bars(PILLARBOX)]),
    "subject_moves_over_bars": lambda: np.concatenate([add_bars(LETTERBOX), apply_shake(draw_disc(84))]),
}


@pytest.mark.parametrize("name", NO_BARS)
def test_detects_no_bars(name):
    assert detect_bounds(to_frames(NO_BARS[name]().astype(np.uint8))) is None


def test_changing_bars_never_cover_image():
    thin_bars = (10, 170, 0, WIDTH)
    assert detect_bounds(to_frames([*add_bars(LETTERBOX)[:5], *add_bars(thin_bars)])) == thin_bars
    assert detect_bounds(to_frames([*add_bars(LETTERBOX), *add_bars(thin_bars)[:5]])) is None


def test_first_frame_rules_out_ordinary_video():
    assert not may_have_bars(to_frames(render_scene())[0])
    assert may_have_bars(to_frames(add_bars(LETTERBOX))[0])


def test_soft_boundary_is_excluded_from_image():
    frames = np.zeros((2, HEIGHT, WIDTH, 3), np.uint8)
    frames[:, 25:155] = 200
    frames[:, [25, 154]] = 70
    frames[:, [26, 153]] = 150
    frames = to_frames(frames)
    assert np.unique(detect_active_area(frames).crop_frame(frames[0]).planes[0]).tolist() == [200]


@pytest.mark.parametrize("seed", range(12))
def test_only_active_area_changes(seed):
    """Any parity of the frame size and of the bounds, with each chroma subsampling, and with alpha."""
    generator = np.random.default_rng(seed)
    height, width = generator.integers(80, 90, 2)
    top, left = generator.integers(5, 15, 2)
    bottom, right = generator.integers(60, 75, 2)
    luma = np.full((height, width), 64, np.uint16)
    luma[top:bottom, left:right] = 600
    row_step, column_step = [(2, 2), (1, 2), (1, 1)][seed % 3]
    chroma = np.full_like(luma[::row_step, ::column_step], 512)
    frame = Frame((luma, chroma, chroma), 10, 0.0, 1.0, alpha=luma)

    def add_offset(frames):
        return (tuple(plane + 100 for plane in (*frame.planes, frame.alpha)) for frame in frames)

    [planes] = detect_active_area([frame]).apply_transform(add_offset, iter([frame]))
    is_image = luma == 600
    assert np.array_equal(planes[0], luma + 100 * is_image)
    assert np.array_equal(planes[3], planes[0])
    padded = np.pad(is_image, ((0, height % row_step), (0, width % column_step)))
    coverage = padded.reshape(len(chroma), row_step, -1, column_step).mean((1, 3))
    assert np.array_equal(planes[1], 512 + 100 * coverage)


@pytest.mark.parametrize(
    ("mode", "max_jitter_ratio"), [("live", 0.5), ("buffered", 0.3), ("offline", 0.2), ("rgb", 0.5)]
)
def test_stabilizes_image_and_preserves_bars(tmp_path, mode, max_jitter_ratio):
    frames = add_bars(UNEQUAL_BARS)
    frames[:, 160:170, 100:200] = 255
    source = make_video(tmp_path / "in.mp4", frames=list(frames), rotation=(90, False), options={"crf": "20"})
    result = stabilize_file(source, tmp_path / "out.mp4", mode=mode, crf=0, compare=True)
    assert result.notes == ["Found bars around a 140x264 image. Only the image was stabilized."]
    # The frames are stored unrotated, so the comparison's halves are stacked vertically.
    before, after = np.split(np.array([frame.planes[0] for frame in read_frames(tmp_path / "out.mp4")]), 2, axis=1)
    assert np.array_equal(before, [frame.planes[0] for frame in read_frames(source)])
    region = get_region(UNEQUAL_BARS)
    assert compute_jitter(track_shifts(after[region][3:-3])) < max_jitter_ratio * compute_jitter(
        track_shifts(before[region][3:-3])
    )
    assert after[region].min() > 35
    after[region] = before[region]
    assert np.array_equal(after, before)
