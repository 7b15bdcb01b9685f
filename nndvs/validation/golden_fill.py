"""Golden vectors for the live fill algorithm. The motions and the path are inputs, so they suit every bundle."""

from pathlib import Path

import cv2
import numpy as np

from nndvs.bundle.graphs import Tensors
from nndvs.files import atomic_write
from nndvs.geometry import get_vertex_positions
from nndvs.runtime.fill.frame import THUMBNAIL_SIZE, SourceFrame
from nndvs.runtime.fill.renderer import Renderer, RenderTask
from nndvs.runtime.image import Image
from nndvs.runtime.mesh import compute_safe_mesh, get_path_crop, widen_mesh
from nndvs.runtime.stream import DEFAULT_INTERVAL_S, Motion
from nndvs.synthetic.images import generate_image
from nndvs.validation.golden import Golden, GoldenIndex, StageSpec, check_golden_output, create_array_spec
from nndvs.validation.tolerances import FILL_TOLERANCES

GRID = (7, 9)
CROP = 0.98
# For each frame: the camera's x and y in pixels, its roll in degrees and its exposure; then the output's x and y offset
# in percent. The history is recentered for exposure at frame 3, and for displacement at frame 6. Frame 9 is a cut.
CAMERA_PATH = np.array(
    [
        (0, 0, 0, 1, -4, 3),
        (5, -3, 0, 1, -3, 4),
        (10, -6, 0.5, 1.04, -5, 5),
        (12, -2, 1, 1.15, -5, 3),
        (16, 3, 1, 1.15, -5, -4),
        (20, 5, 1.5, 1.12, -5, -5),
        (25, 4, 2, 1.11, -5, -4),
        (38, 1, 2.5, 1.11, -5, 3),
        (35, -3, 2, 1.11, 4, 5),
        (0, 0, 0, 1, -5, 5),
        (-7, 4, -0.5, 1, 5, -5),
    ]
)
CUT_INDEX = 9
CONFIDENCE = 0.8
# The motions are wrong by this much, in percent, so that their refinement matters.
MOTION_ERROR = (0.3, -0.4)


def write_fill_golden(output: Path, *, force: bool = False) -> None:
    """Write the vectors to the directory `output`. Raises `OutputError` if it cannot be replaced."""
    check_golden_output(output, force=force)
    golden = create_fill_golden()
    with atomic_write(output) as temporary_path:
        golden.save(temporary_path)
        check_golden_output(output, force=force)


def create_fill_golden() -> Golden:
    """Generate the inputs, and compute the expected outputs with the reference host."""
    inputs = _generate_inputs()
    indices = np.arange(len(CAMERA_PATH))
    timestamps_s = tuple((indices * DEFAULT_INTERVAL_S).tolist())
    outputs = compute_fill_outputs(inputs)
    index = GoldenIndex(
        crop=CROP,
        aspect=THUMBNAIL_SIZE[0] / THUMBNAIL_SIZE[1],
        order=tuple(indices.tolist()),
        timestamps_s=timestamps_s,
        inputs={name: create_array_spec(name, values) for name, values in inputs.items()},
        expected={
            name: StageSpec(**create_array_spec(name, outputs[name]).to_dict(), metric=metric, tolerance=tolerance)
            for name, (metric, tolerance) in FILL_TOLERANCES.items()
        },
    )
    return Golden(index, inputs, outputs)


def compute_fill_outputs(inputs: Tensors) -> Tensors:
    """Return the arrays that a port must compute from `inputs`."""
    renderer = Renderer(fill=True)
    rows = []
    for index, rgb in enumerate(inputs["frames"]):
        motion = Motion(inputs["motions"][index], float(inputs["confidences"][index]), DEFAULT_INTERVAL_S)
        mesh = widen_mesh(inputs["path_meshes"][index], CROP)
        (output,) = renderer.render_frame(RenderTask(SourceFrame(Image(rgb), motion, GRID), mesh))
        assert renderer.history
        rows.append((mesh, renderer.history.gain, renderer.history.displacement, output))
    return dict(zip(FILL_TOLERANCES, map(np.array, zip(*rows, strict=True)), strict=True))


def _generate_inputs() -> Tensors:
    width, height = THUMBNAIL_SIZE
    rng = np.random.default_rng(3)
    scenes = [cv2.GaussianBlur(generate_image(rng, 2 * width, 2 * height, detail=0.8), (0, 0), 1) for _ in range(2)]
    vertices_px = np.vstack([(get_vertex_positions(*GRID) + 0.5) * [[width], [height]] - 0.5, np.ones(np.prod(GRID))])
    frames = []
    motions = []
    meshes = []
    previous_camera = np.eye(3)
    for index, (x, y, roll_degrees, exposure, *offset) in enumerate(CAMERA_PATH):
        camera = np.eye(3)  # from the frame's pixels to the scene's
        camera[:2] = cv2.getRotationMatrix2D((width / 2, height / 2), roll_degrees, 1)
        camera[:2, 2] += (x + width / 2, y + height / 2)
        scene = scenes[index >= CUT_INDEX].copy()
        # An object that leaves through the left edge.
        cv2.circle(scene, (width // 2 + 24 - 3 * index, height), 14, (220, 40, 40), -1, cv2.LINE_AA)
        frame = cv2.warpAffine(scene, camera[:2], THUMBNAIL_SIZE, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        frames.append(cv2.convertScaleAbs(frame, alpha=0.85 * exposure))
        motion_px = np.linalg.solve(camera, previous_camera @ vertices_px)[:2] - vertices_px[:2]
        motions.append(100 * motion_px / [[width], [height]] + np.reshape(MOTION_ERROR, (2, 1)))
        warp = np.reshape(offset, (2, 1)) + get_vertex_positions(*GRID)[::-1] * [[1], [-2]]
        meshes.append(compute_safe_mesh(warp, *GRID, get_path_crop(CROP, fill=True)))
        previous_camera = camera
    confidences = np.full(len(frames), CONFIDENCE, np.float32)
    confidences[[0, CUT_INDEX]] = 0
    return {
        "frames": np.array(frames),
        "motions": np.array(motions, np.float32) * confidences[:, None, None],
        "confidences": confidences,
        "path_meshes": np.array(meshes, np.float32),
    }
