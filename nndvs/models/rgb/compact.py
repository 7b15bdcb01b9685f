"""The compact regressor. It computes a mesh for each frame at low resolution, and composites the full-size frames."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nndvs.geometry import get_vertex_positions
from nndvs.models.grid import register_constants
from nndvs.models.rgb.alignment import ASPECT, HEIGHT, WIDTH, Alignment, build_term_polynomials
from nndvs.runtime.rgb.window import COMPOSITING_ORDER, FEATHER_FRACTION, MIDDLE_INDEX, WINDOW_FRAME_COUNT

MESH_ROWS = 5
MESH_COLUMNS = 7
# The largest weights of a near and a far neighbor in the new view. Without a bound, the L2 loss learns to
# extrapolate, which adds shake with each pass and samples outside every frame.
MAX_NEIGHBOR_WEIGHTS = (0.2, 0.24)
MIN_CONFIDENCE = 0.1
# By frame index, in compositing order: the warped frame and its coverage of the output.
Layers = dict[int, tuple[Tensor, Tensor]]


class CompactRegressor(nn.Module):
    """Maps five RGB frames, [N, 15, H, W] in [0, 1], to the stabilized middle frame."""

    name = "compact"
    stored_attribute_names: ClassVar = {"neighbor_weights": "say"}

    vertices: Tensor
    polynomials: Tensor
    max_neighbor_weights: Tensor
    gray_kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.alignment = Alignment()
        # Logits. The weights start near zero, so that an untrained model barely moves the view.
        self.neighbor_weights = nn.Parameter(torch.full((2,), -0.25))
        gray_matrix = torch.kron(torch.eye(WINDOW_FRAME_COUNT), torch.tensor([[0.25, 0.5, 0.25]]))
        register_constants(
            self,
            vertices=torch.tensor(get_vertex_positions(MESH_ROWS, MESH_COLUMNS) * 2).float()[None],
            polynomials=(build_term_polynomials() * torch.tensor([1, ASPECT]).view(2, 1, 1)).flatten(1),
            max_neighbor_weights=torch.tensor(MAX_NEIGHBOR_WEIGHTS),
            gray_kernel=gray_matrix[:, :, None, None] * 255,
        )

    def forward(self, frames: Tensor) -> Tensor:
        return composite_frames(warp_frames(frames, self.compute_meshes(frames)))

    def compute_meshes(self, frames: Tensor) -> Tensor:
        """Return [N, frames, rows, columns, 2]: where the output's regular grid samples each frame, in [0, 1]."""
        rows, columns = _get_pixel_centers(frames)
        gray = F.conv2d(frames, self.gray_kernel)
        downsampled = _build_resampling_matrix(HEIGHT, rows) @ gray @ _build_resampling_matrix(WIDTH, columns).T
        motions, *scores = self.alignment(downsampled)
        fields = (motions @ self.polynomials).view(-1, WINDOW_FRAME_COUNT - 1, 2, 9)
        confidences, camera_motion_scores = (score.view(-1, WINDOW_FRAME_COUNT - 1) for score in scores)
        near = torch.minimum(confidences[:, 1:2], confidences[:, 2:3])
        far = torch.minimum(near, torch.minimum(confidences[:, :1], confidences[:, 3:]))
        # A handheld camera also pauses, so only one that is still for the whole window counts as a tripod.
        weights = torch.cat([near, far], 1) * camera_motion_scores.amax(1, keepdim=True)
        weights = weights * self.max_neighbor_weights * (8 * self.neighbor_weights).sigmoid()
        vertices = self.vertices + 0 * near[:, :, None]  # broadcast over the batch
        # Opposite neighbors have equal weight, so a constant pan cancels out.
        positions = _track_points(fields, vertices)
        neighbor_sums = torch.stack([positions[:, 1] + positions[:, 3], positions[:, 0] + positions[:, 4]], 1)
        second_differences = neighbor_sums - 2 * vertices[:, None]
        positions = _track_points(fields, vertices - (second_differences * weights[:, :, None, None]).sum(1))
        # An unmatched neighbor gets a mesh outside the frame, so that it covers nothing.
        is_unmatched = (torch.cat([far, near, torch.ones_like(near), near, far], 1) < MIN_CONFIDENCE)[:, :, None, None]
        meshes = torch.where(is_unmatched, vertices[:, None] + 4, positions)
        return (meshes / 2 + 0.5).transpose(2, 3).reshape(-1, WINDOW_FRAME_COUNT, MESH_ROWS, MESH_COLUMNS, 2)


def _track_points(fields: Tensor, points: Tensor) -> Tensor:
    """Return [N, frames, 2, points]: the position in each frame of the middle frame's `points`."""

    def evaluate_field(pair_index: int, position: Tensor) -> Tensor:
        position = position.clamp(-2, 2)
        powers = torch.stack([torch.ones_like(position), position, position * position], 2)
        field = fields[:, pair_index]
        return field @ (powers[:, 1, :, None] * powers[:, 0, None]).view(-1, 9, MESH_ROWS * MESH_COLUMNS)

    positions = [points]
    for step in range(MIDDLE_INDEX):
        earlier_index = MIDDLE_INDEX - 1 - step
        first_guess = positions[0] - evaluate_field(earlier_index, positions[0])
        earlier = positions[0] - evaluate_field(earlier_index, first_guess)
        later = positions[-1] + evaluate_field(MIDDLE_INDEX + step, positions[-1])
        positions = [earlier, *positions, later]
    return torch.stack(positions, 1)


def warp_frames(frames: Tensor, meshes: Tensor) -> Layers:
    """Sample each of `frames`, [N, 15, H, W], through its mesh from `CompactRegressor.compute_meshes`."""
    rows, columns = map(_build_interpolation_matrix, _get_pixel_centers(frames), (MESH_ROWS, MESH_COLUMNS))
    layers = {}
    for index in COMPOSITING_ORDER:
        grid = rows @ (2 * meshes[:, index].permute(0, 3, 1, 2) - 1) @ columns.T
        frame = frames[:, 3 * index : 3 * index + 3]
        extent = grid.detach().abs()
        coverage = (1 + (1 - torch.maximum(extent[:, :1], extent[:, 1:])) / (2 * FEATHER_FRACTION)).clamp(0, 1)
        layers[index] = (F.grid_sample(frame, grid.permute(0, 2, 3, 1), "bilinear", "border", False), coverage)
    return layers


def composite_frames(layers: Layers) -> Tensor:
    """Return the warped middle frame, with the area that it does not cover filled from its neighbors."""
    composite = layers[MIDDLE_INDEX][0]
    for image, coverage in layers.values():
        composite = composite + coverage * (image - composite)
    return composite


def _get_pixel_centers(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and column centers in [0, 1]. A cumulative sum keeps the size dynamic in ONNX."""
    rows, columns = (torch.ones_like(line) for line in (frames[0, 0, :, 0], frames[0, 0, 0]))
    return (rows.cumsum(0) - 0.5) / rows.sum(), (columns.cumsum(0) - 0.5) / columns.sum()


def _build_resampling_matrix(output_size: int, input_centers: Tensor) -> Tensor:
    """Return [output_size, pixels] for linear interpolation, with antialiasing where it downsamples."""
    output_centers = (torch.arange(output_size, device=input_centers.device) + 0.5) / output_size
    distances = (output_centers[:, None] - input_centers).abs()
    weights = (1 - distances / (2 * input_centers[:1]).clamp(min=1 / output_size)).relu()
    return weights / weights.sum(1, keepdim=True)


def _build_interpolation_matrix(centers: Tensor, vertex_count: int) -> Tensor:
    """Return [pixels, vertex_count] for linear interpolation between vertices that span the frame edge to edge."""
    offsets = centers[:, None] * (vertex_count - 1) - torch.arange(vertex_count, device=centers.device)
    return (1 - offsets.abs()).relu()
