from dataclasses import replace

import cv2
import numpy as np
import pytest

from nndvs import ArgumentError, FrameError, NndvsError, Stabilizer
from nndvs.runtime.camera import CameraStabilizer
from nndvs.runtime.image import Image
from nndvs.runtime.loading import SHIPPED_BUNDLES, load_graphs
from nndvs.runtime.mesh import get_identity_mesh
from nndvs.runtime.resize import Viewport
from nndvs.synthetic.clip import generate_frames


@pytest.fixture(scope="module")
def frames():
    return list(generate_frames(12, 320, 180, fps=60))


def run_stabilizer(frames, mode, **options):
    stabilizer = Stabilizer(mode=mode, smoothness=0.7, **options)
    outputs = [stabilizer.process(frame, index / 60) for index, frame in enumerate(frames)]
    return [*(output for output in outputs if output is not None), *stabilizer.flush()]


@pytest.mark.parametrize(("size", "options"), [(None, {}), ((160, 90), {"fill": True, "crop": 1})])
def test_outputs_equal_live_and_buffered_modes_with_one_estimate_per_frame(frames, size, options):
    calls = []

    def count_calls(graphs):
        return replace(graphs, estimator=lambda inputs: calls.append(1) or graphs.estimator(inputs))

    bundles = (count_calls(load_graphs(None, mode)) for mode in ("live", "buffered"))
    camera = CameraStabilizer(*bundles, smoothness=0.7, preview_size=size, **options)
    camera.start_recording()
    reused_buffer = np.empty_like(frames[0])
    outputs = []
    for index, frame in enumerate(frames):
        reused_buffer[:] = frame
        outputs.append(camera.process(reused_buffer, index / 60))
    recording = [*(output.recorded for output in outputs[7:]), *camera.stop_recording()]
    assert len(calls) == len(frames)
    expected_previews = run_stabilizer(frames, "live", output_size=size, **options)
    np.testing.assert_array_equal([output.preview for output in outputs], expected_previews)
    np.testing.assert_array_equal([item.frame for item in recording], run_stabilizer(frames, "buffered", **options))


def test_recordings_start_and_stop_without_changing_preview(frames):
    camera = CameraStabilizer(smoothness=0.7)
    previews = []
    recordings = []
    for index, frame in enumerate(frames):
        if index in (2, 8):
            camera.start_recording()
        preview, recorded = camera.process(frame, index / 60)
        assert recorded is None
        previews.append(preview)
        if index in (4, 9, 10):
            recordings.append([round(item.timestamp_s * 60) for item in camera.stop_recording()])
    assert recordings == [[2, 3, 4], [8, 9], []]
    np.testing.assert_array_equal(previews, run_stabilizer(frames, "live"))


def test_1080p60_outputs_from_larger_nv12_capture(frames):
    camera = CameraStabilizer(preview_size=(853, 480), recording_size=(1920, 1080))
    camera.start_recording()
    for index, frame in enumerate(frames[:2]):
        nv12 = (cv2.resize(frame[..., 0], (2560, 1920)), cv2.resize(frame[..., 1:], (1280, 960)))
        preview, _ = camera.process(nv12, index / 60)
        assert [plane.shape for plane in preview] == [(480, 853), (240, 427, 2)]
    shapes = [[plane.shape for plane in item.frame] for item in camera.stop_recording()]
    assert shapes == [[(1080, 1920), (540, 960, 2)]] * 2


@pytest.mark.parametrize("size", [(160, 90), (60, 120), (640, 480), (40, 30)])
def test_other_size_shows_center_of_same_view_without_aliasing(size):
    rows, columns = np.mgrid[:240, :320]
    stripes = 20 * (-1) ** columns if size == (40, 30) else 0
    scene = 128 + 50 * np.sin(columns / 25) + 50 * np.cos(rows / 20)
    mesh = get_identity_mesh(7, 9, 0.9) + np.random.default_rng(0).normal(0.02, 0.001, (7, 9, 2))
    (view,) = Image((scene.astype(np.uint8),)).warp_planes(mesh)
    width, height = np.rint(np.array(size) / max(size[0] / 320, size[1] / 240)).astype(int)
    center = cv2.getRectSubPix(view, (width, height), (159.5, 119.5))
    image = Image(((scene + stripes).astype(np.uint8),))
    (actual,) = Viewport.from_size(size, image, 0.9).render_image(image, mesh, 0.9, "linear")
    assert np.abs(actual - cv2.resize(center, size).astype(float)).mean() < 1.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preview_size": (0, 10)}, "`preview_size` must be a width and a height"),
        ({"recording_size": "large"}, "recording_size"),
        ({"interpolation": "nearest"}, "interpolation"),
        ({"recording_bundle": SHIPPED_BUNDLES / "live"}, "`recording_bundle` must be a buffered bundle"),
        ({"preview_bundle": SHIPPED_BUNDLES / "unet", "smoothness": 0.2}, "no `smoothness` input"),
    ],
)
def test_rejects_invalid_argument(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        CameraStabilizer(**arguments)


def test_errors_lose_no_recorded_frame(frames):
    camera = CameraStabilizer()
    camera.start_recording()
    camera.process(frames[0], 0)
    with pytest.raises(NndvsError, match="recording is in progress"):
        camera.start_recording()
    for frame, timestamp_s in [(frames[1], np.nan), (frames[1][..., 0], 1), (None, 1)]:
        with pytest.raises(FrameError):
            camera.process(frame, timestamp_s)
    assert [item.timestamp_s for item in camera.stop_recording()] == [0]
