"""The float RGB regressor as an exportable graph, and its contract."""

import hashlib

import torch
from torch import Tensor, nn

from nndvs.bundle.rgb import DynamicTensorSpec, RegressorSpec, RgbContract
from nndvs.models.rgb.alignment import HEIGHT, WIDTH
from nndvs.models.rgb.compact import MESH_COLUMNS, MESH_ROWS, CompactRegressor, composite_frames, warp_frames
from nndvs.models.weights import Regressor
from nndvs.runtime.rgb.window import WINDOW_FRAME_COUNT

FRAMES_SPEC = DynamicTensorSpec(
    name="frames",
    shape=("batch", 3 * WINDOW_FRAME_COUNT, "height", "width"),
    unit="0 to 1",
    meaning="R, G and B of five frames in a row, oldest first.",
)
STABILIZED_SPEC = DynamicTensorSpec(
    name="steady",
    shape=("batch", 3, "height", "width"),
    unit="0 to 1",
    meaning="R, G and B of the steady middle frame.",
)
MESHES_SPEC = DynamicTensorSpec(
    name="meshes",
    shape=("batch", WINDOW_FRAME_COUNT, MESH_ROWS, MESH_COLUMNS, 2),
    unit="0 to 1",
    meaning="x and y at which the steady frame's regular grid samples each frame.",
)


class RegressorGraph(nn.Module):
    """Wraps `model` with the named inputs and outputs that its bundle has."""

    state_pairs = ()

    def __init__(self, model: Regressor) -> None:
        super().__init__()
        self.model = model
        if isinstance(model, CompactRegressor):
            spec = RegressorSpec(inputs=(FRAMES_SPEC,), outputs=(STABILIZED_SPEC, MESHES_SPEC))
            self.contract = RgbContract(arch=model.name, analysis_size=(WIDTH, HEIGHT), regressor=spec)
        else:
            spec = RegressorSpec(inputs=(FRAMES_SPEC,), outputs=(STABILIZED_SPEC,))
            self.contract = RgbContract(arch=model.name, reach_px=model.reach_px, regressor=spec)
        self.input_names = ["frames"]
        self.output_names = [tensor.name for tensor in spec.outputs]
        self.eval()

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        if isinstance(self.model, CompactRegressor):
            meshes = self.model.compute_meshes(frames)
            return composite_frames(warp_frames(frames, meshes)), meshes
        return (self.model(frames),)

    def make_example_inputs(self) -> tuple[Tensor]:
        return (torch.zeros(3, 3 * WINDOW_FRAME_COUNT, 20, 24),)


def hash_weights(model: Regressor) -> str:
    """Return the `weights_sha256` of a manifest. It depends on the order of the parameters, not on their names."""
    return hashlib.sha256(
        b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    ).hexdigest()
