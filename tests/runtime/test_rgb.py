"""The RGB regressor's host, with the shipped bundle."""

import json
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nndvs import BackendError, BundleError, Stabilizer
from nndvs.backends.ort_cuda import has_cuda
from nndvs.bundle.any_bundle import open_bundle
from nndvs.bundle.rgb import RgbBundle
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.runtime.mesh import get_identity_mesh
from nndvs.runtime.rgb.color import YuvFrame
from nndvs.runtime.rgb.composite import composite_frames
from nndvs.runtime.rgb.regressor import RgbRegressor
from nndvs.runtime.rgb.window import iterate_windows
from nndvs.video import Frame, to_rgb
from tests.scenes import compute_jitter, generate_landscape, generate_tremor, render_frames, track_shifts

RGB_BUNDLE = SHIPPED_BUNDLES / "rgb"
FULL_REGION = (slice(None), slice(None))


@pytest.fixture(scope="module")
def regressor():
    bundle = RgbBundle.open(RGB_BUNDLE)
    return RgbRegressor(bundle.load(), bundle.manifest.contract)


def convert_to_yuv(rgb):
    height, width = rgb.shape[:2]
    yuv = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    return YuvFrame((yuv[:height], *yuv[height:].reshape(2, height // 2, width // 2)), matrix=6)


def get_luma_planes(frames):
    return [frame.planes[0] for frame in frames]


@given(st.integers(1, 9))
@settings(derandomize=True)
def test_windows_are_centered_and_symmetric(frame_count):
    windows = np.array(list(iterate_windows(range(frame_count))))
    assert windows[:, 2].tolist() == list(range(frame_count))
    assert (windows + windows[:, ::-1] == 2 * windows[:, 2:3]).all()
    assert windows[2:-2].tolist() == [list(range(start, start + 5)) for start in range(frame_count - 4)]


@pytest.mark.parametrize("size", [(640, 360), (300, 480)])
def test_each_pass_reduces_jitter(regressor, size):
    inputs = list(map(convert_to_yuv, render_frames(generate_tremor(24, fps=20, size_px=5), size=size)))
    once = list(regressor.stabilize(inputs, 1))
    twice = list(regressor.stabilize(once, 1))
    jitters = [compute_jitter(track_shifts(get_luma_planes(frames)[4:-4])) for frames in (inputs, once, twice)]
    assert len(once) == len(inputs)
    assert jitters[1] < 0.55 * jitters[0]
    assert jitters[2] < 0.75 * jitters[1]


def test_neighbors_fill_border_with_true_scene(regressor):
    path = [(0, 0), (0, 0), (24, -16), (0, 0), (0, 0)]
    inputs = list(map(convert_to_yuv, render_frames(path)))
    stabilized = list(regressor.stabilize(inputs, 1))[2]
    shift = -track_shifts(get_luma_planes([inputs[0], stabilized]))[0]
    expected = convert_to_yuv(render_frames([shift])[0])
    assert np.abs(shift).max() < 4
    for actual_plane, expected_plane in zip(stabilized.planes, expected.planes, strict=True):
        assert (
            min(cv2.PSNR(actual_plane[edge], expected_plane[edge]) for edge in (np.s_[:, :6], np.s_[-6:], FULL_REGION))
            > 30
        )


def test_constant_pan_and_tripod_are_unchanged(regressor):
    pan = render_frames([(7 * index, 0) for index in range(8)])
    tripod = render_frames([(0, 0)] * 8)
    for index, frame in enumerate(tripod):
        left = 100 + 9 * index + 5 * (index % 2)
        frame[60:330, left : left + 170] = generate_landscape(1)[:270, :170]
    for frames in (pan, tripod):
        inputs = list(map(convert_to_yuv, frames))
        shifts = [track_shifts(get_luma_planes(pair)) for pair in zip(inputs, regressor.stabilize(inputs), strict=True)]
        assert np.abs(shifts).max() < 0.1


def test_shots_are_independent(regressor):
    images = [generate_landscape(0), generate_landscape(1), np.zeros_like(generate_landscape()), generate_landscape(0)]
    path = generate_tremor(4, fps=10, size_px=12)
    shots = [
        list(map(convert_to_yuv, render_frames(path[:frame_count], image)))
        for frame_count, image in zip((4, 3, 1, 2), images, strict=True)
    ]
    expected = [frame for shot in shots for frame in regressor.stabilize(shot)]
    actual = regressor.stabilize(frame for shot in shots for frame in shot)
    assert np.array_equal(get_luma_planes(actual), get_luma_planes(expected))


def test_host_composite_matches_graph(regressor):
    frames = render_frames([(0, 0, 0), (9, 4, 1), (-14, 12, -1.5), (3, -6, 0.5), (8, 0, 0)], size=(320, 180))
    outputs = regressor.graph({"frames": np.concatenate(frames, 2).transpose(2, 0, 1)[None] / np.float32(255)})
    composite = composite_frames([YuvFrame(cv2.split(frame)).image for frame in frames], outputs["meshes"][0], "linear")
    assert np.abs(np.array(composite) - 255 * outputs["steady"][0]).max() < 3
    assert cv2.PSNR(cv2.merge(composite), frames[2]) < 25


@given(st.integers(0, 1000), st.sampled_from([0.01, 0.1, 10, np.nan]), st.integers(1, 40), st.integers(1, 40))
@settings(derandomize=True, deadline=None)
def test_composite_stays_within_input_range(seed, spread, height, width):
    rng = np.random.default_rng(seed)
    planes = [rng.integers(600, 700, (height, width), np.uint16) for _ in range(5)]
    meshes = get_identity_mesh(5, 7, 1) + (rng.normal(size=(5, 1, 1, 2)) + rng.normal(size=(5, 5, 7, 2)) / 10) * spread
    [composite] = composite_frames(
        [YuvFrame((plane,), 10).image for plane in planes], meshes.astype(np.float32), "linear"
    )
    assert composite.shape == (height, width) and 600 <= composite.min() <= composite.max() < 700


@pytest.mark.parametrize(("matrix", "full_range", "bit_depth"), [(1, False, 8), (6, True, 8), (9, False, 10)])
def test_rgb_conversion_matches_ffmpeg(matrix, full_range, bit_depth):
    levels = np.random.default_rng(0).integers(100, 150, (3, 8, 8)) << (bit_depth - 8)
    planes = tuple(levels.astype(np.uint8 if bit_depth == 8 else np.uint16))
    frame = YuvFrame(planes, bit_depth, 1, matrix, full_range)
    expected = to_rgb(Frame(planes, bit_depth, 0, 1, matrix, full_range))
    assert np.abs(255 * frame.crop_rgb(FULL_REGION).transpose(1, 2, 0) - expected).max() < 1.5
    assert np.array_equal(frame.add_rgb_residual(np.zeros((3, 8, 8), np.float32)), planes)
    redder = frame.with_planes(frame.add_rgb_residual(np.tile(np.float32([0.1, 0, 0]).reshape(3, 1, 1), (8, 8))))
    assert (redder.crop_rgb(FULL_REGION) - frame.crop_rgb(FULL_REGION)).mean((1, 2)) == pytest.approx(
        [0.1, 0, 0], abs=0.006
    )


def test_rejects_bundle_of_other_kind():
    with pytest.raises(BundleError, match="holds the RGB regressor"):
        Stabilizer(RGB_BUNDLE)
    with pytest.raises(BundleError, match="holds the mesh models"):
        RgbBundle.open(SHIPPED_BUNDLES / "live")


@pytest.mark.parametrize(
    "mutate",
    [
        lambda fields: fields.update(graph_files={"regressor": "../live/estimator.onnx"}),
        lambda fields: fields.update(sha256={}),
        lambda fields: fields["contract"].update(analysis_size=[1 << 20, 1 << 20]),
        lambda fields: fields["contract"].update(analysis_size=None),
        lambda fields: fields["contract"].update(analysis_size=None, reach_px=3),
    ],
)
def test_rejects_corrupt_bundle(tmp_path, mutate):
    manifest = shutil.copytree(RGB_BUNDLE, tmp_path / "bundle") / "manifest.json"
    mutate(fields := json.loads(manifest.read_text()))
    manifest.write_text(json.dumps(fields))
    with pytest.raises(BundleError, match="is damaged"):
        open_bundle(manifest.parent).load()


@pytest.mark.skipif(has_cuda(), reason="needs an ONNX Runtime without CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_start_failure_raises(monkeypatch):
    # ONNX Runtime then falls back, as it does with no driver.
    monkeypatch.setattr("nndvs.backends.ort_cuda.has_cuda", lambda: True)
    with pytest.raises(BackendError, match="cannot start CUDA"):
        RgbBundle.open(RGB_BUNDLE).load(device="cuda")


@pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu")
def test_cuda_matches_cpu(regressor):
    on_gpu = RgbRegressor(RgbBundle.open(RGB_BUNDLE).load(device="cuda"), regressor.contract)
    inputs = list(map(convert_to_yuv, render_frames(generate_tremor(8))))
    assert cv2.PSNR(*(np.array(get_luma_planes(host.stabilize(inputs))) for host in (on_gpu, regressor))) > 50
