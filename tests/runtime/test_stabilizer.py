import subprocess
import sys
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from nndvs import ArgumentError, Stabilizer
from nndvs.runtime.mesh import get_identity_mesh
from tests.scenes import compute_jitter, generate_tremor, render_frames, run_stabilizer, track_shifts


@pytest.fixture(scope="module")
def input_frames():
    return render_frames(generate_tremor(45))


def convert_to_yuv420(frame):
    y, u, v = cv2.split(cv2.cvtColor(frame, cv2.COLOR_RGB2YUV))
    return y, *(cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in (u, v))


def compute_last_mesh(frames, **options):
    stabilizer = Stabilizer()
    for frame in frames:
        stabilizer.process(frame, **options)
    return stabilizer.mesh


@pytest.mark.parametrize(("mode", "max_ratio"), [("live", 0.3), ("buffered", 0.15)])
def test_reduces_jitter(input_frames, mode, max_ratio):
    assert compute_jitter(track_shifts(run_stabilizer(input_frames, mode))) < max_ratio * compute_jitter(
        track_shifts(input_frames)
    )


def test_first_frame_is_centered_crop_with_no_delay(input_frames):
    output = Stabilizer(crop=0.8).process(input_frames[0])
    assert cv2.PSNR(output, cv2.resize(input_frames[0][36:-36, 64:-64], (640, 360))) > 45


@pytest.mark.parametrize("frame_count", [0, 1, 2, 7, 8, 20])
def test_buffered_mode_returns_frames_in_order_from_reused_buffer(frame_count):
    stabilizer = Stabilizer(mode="buffered")
    buffer = np.empty((36, 64, 3), np.uint8)
    outputs = []
    for level in range(frame_count):
        buffer[:] = level
        outputs.append(stabilizer.process(buffer))
    assert [output is None for output in outputs] == [index < 7 for index in range(frame_count)]
    assert [np.unique(frame).tolist() for frame in outputs[7:] + stabilizer.flush()] == [
        [level] for level in range(frame_count)
    ]


def test_reset_and_flush_start_new_stream(input_frames):
    stabilizer = Stabilizer()
    expected = [stabilizer.process(frame) for frame in input_frames[:6]]
    for restart in (stabilizer.reset, stabilizer.flush):
        restart()
        assert np.array_equal([stabilizer.process(frame) for frame in input_frames[:6]], expected)


def test_all_frame_layouts_give_same_mesh(input_frames):
    frames = input_frames[:10]
    planes = [convert_to_yuv420(frame) for frame in frames]
    expected = compute_last_mesh(frames)
    # A precondition: the warp (0.0037) exceeds four times the tolerance below, so the identity mesh cannot pass.
    assert np.abs(expected - get_identity_mesh(7, 9, 0.9)).max() > 0.003
    meshes = {
        "bgr": compute_last_mesh([frame[..., ::-1] for frame in frames]),
        "portrait": compute_last_mesh([frame.transpose(1, 0, 2) for frame in frames]).transpose(1, 0, 2)[..., ::-1],
        "planar": compute_last_mesh(planes),
        "nv12": compute_last_mesh([(y, np.dstack([u, v])) for y, u, v in planes]),
        "10-bit": compute_last_mesh(
            [tuple(plane.astype(np.uint16) * 4 for plane in yuv) for yuv in planes], bit_depth=10
        ),
        "larger": compute_last_mesh(
            [cv2.resize(frame, (1920, 1080), interpolation=cv2.INTER_CUBIC) for frame in frames]
        ),
        "anamorphic": compute_last_mesh([cv2.resize(frame, (320, 360)) for frame in frames], pixel_aspect=2),
    }
    for name, mesh in meshes.items():
        assert np.abs(mesh - expected).max() < 7e-4, name


@pytest.mark.parametrize("block", [(2, 2), (1, 2), (1, 1)])
def test_chroma_is_aligned_with_luma(input_frames, block):
    def subsample(plane):
        return cv2.resize(plane, None, fx=1 / block[1], fy=1 / block[0], interpolation=cv2.INTER_AREA)

    stabilizer = Stabilizer()
    for frame in input_frames[:8]:
        luma = cv2.GaussianBlur(frame[..., 1], (0, 0), 2)
        y, u, _ = stabilizer.process((luma, subsample(luma), subsample(luma)))
    assert cv2.PSNR(subsample(y), u) > 45


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_interleaved_chroma_equals_planar(input_frames, interpolation):
    planar = Stabilizer(interpolation=interpolation)
    interleaved = Stabilizer(interpolation=interpolation)
    for y, u, v in map(convert_to_yuv420, input_frames[:4]):
        _, *expected = planar.process((y, u, v))
        assert np.array_equal(interleaved.process((y, np.dstack([u, v])))[1], np.dstack(expected))


def test_accepts_read_only_strided_input_and_returns_new_arrays(input_frames):
    expected = run_stabilizer(input_frames[:4])
    stabilizer = Stabilizer()
    outputs = []
    for frame in input_frames[:4]:
        strided = np.repeat(frame[::-1], 2, 1)[::-1, ::2]
        strided.flags.writeable = False
        outputs.append(stabilizer.process(strided))
    assert np.array_equal(outputs, expected)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (161, 121), (9, 700), (7680, 4320)])
def test_preserves_frame_size(size):
    frame = np.full((*size[::-1], 3), 77, np.uint8)
    output = Stabilizer().process(frame)
    assert np.array_equal(output, frame)


def test_size_change_preserves_path(input_frames):
    frames = input_frames[:10] + [cv2.resize(frame, (1280, 720)) for frame in input_frames[10:20]]
    assert np.abs(compute_last_mesh(frames) - compute_last_mesh(input_frames[:20])).max() < 1e-3


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), {}, "HxWx3 uint8.*got 8x8x3 float32"),
        (np.zeros((8, 8, 5), np.uint8), {}, "HxWx3 uint8.*got 8x8x5 uint8"),
        (np.zeros((8, 8), np.uint8), {}, "HxWx3 uint8.*got 8x8 uint8"),
        (np.zeros((0, 8, 3), np.uint8), {}, "got 0x8x3"),
        (None, {}, "HxWx3 uint8.*got NoneType"),
        ((), {}, "no planes"),
        ((np.zeros((8, 8), np.uint8), np.zeros((3, 3, 2), np.uint8)), {}, "got 8x8 uint8, 3x3x2 uint8"),
        ((np.zeros((8, 8), np.uint16),), {}, "bit_depth"),
        (np.zeros((1, 16385, 3), np.uint8), {}, "1 to 16384"),
        (np.zeros((8, 8, 3), np.uint8), {"timestamp_s": float("nan")}, "timestamp"),
        (np.zeros((8, 8, 3), np.uint8), {"pixel_aspect": 0}, "pixel_aspect"),
    ],
)
def test_invalid_frame_raises_and_preserves_state(input_frames, frame, options, message):
    stabilizer = Stabilizer()
    stabilizer.process(input_frames[0])
    with pytest.raises(ValueError, match=message):
        stabilizer.process(frame, **options)
    assert np.array_equal(stabilizer.process(input_frames[1]), run_stabilizer(input_frames[:2])[1])


@pytest.mark.parametrize("options", [{"crop": 0.2}, {"crop": float("nan")}, {"mode": "x"}, {"interpolation": "x"}])
def test_rejects_invalid_options(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        Stabilizer(**options)


@pytest.mark.parametrize("graph", ["estimator", "smoother"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 6e4])
def test_recovers_from_invalid_graph_output(input_frames, graph, value):
    graphs = Stabilizer().graphs
    calls = []

    def run_faulty_graph(inputs):
        calls.append(None)
        outputs = getattr(graphs, graph)(inputs)
        return {name: np.full_like(array, value) for name, array in outputs.items()} if len(calls) == 3 else outputs

    frames = render_frames(generate_tremor(100)) if np.isfinite(value) else input_frames
    outputs = run_stabilizer(frames, bundle=replace(graphs, **{graph: run_faulty_graph}))
    assert np.shape(outputs) == np.shape(frames)
    if not np.isfinite(value):
        assert compute_jitter(track_shifts(outputs[-20:])) < 0.5 * compute_jitter(track_shifts(frames[-20:]))


def test_memory_is_bounded(input_frames):
    stabilizer = Stabilizer(mode="buffered")
    frames = [frame[::8, ::8].copy() for frame in input_frames]
    memory_bytes = []
    tracemalloc.start()
    for _ in range(4):
        for frame in frames:
            stabilizer.process(frame)
        memory_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert memory_bytes[-1] - memory_bytes[1] < 30_000


def test_runtime_does_not_import_torch():
    program = (
        "import sys, numpy; from nndvs import Stabilizer; Stabilizer().process(numpy.zeros((9, 16, 3), 'uint8'));"
        "print(sorted({'torch', 'ai_edge_litert', 'onnxruntime', 'av', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['ai_edge_litert']"
