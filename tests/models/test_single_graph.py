"""The single graph against the two networks in the reference host, in PyTorch."""

import numpy as np
import pytest
import torch

from nndvs.models.contract import torch_graphs, wrap_single_graph
from nndvs.models.grid import MESH_COLUMNS, MESH_ROWS
from nndvs.models.packing import StateLayout
from nndvs.models.safe_warp import SafeWarp
from nndvs.models.single_graph import SingleGraphNetwork
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.mesh import compute_safe_mesh, get_identity_mesh
from nndvs.validation.closed_loop import SIZE_1080P
from nndvs.validation.golden import Scenario, Step
from nndvs.validation.golden_inputs import generate_golden_inputs
from nndvs.validation.golden_outputs import run_scenario


def test_layout_round_trips_any_shapes():
    shapes = {"whole_rows": (1, 2, 16, 32), "scalar": (1, 1, 1, 1), "partial_row": (1, 15, 2, 63)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    layout = StateLayout(shapes)
    state = layout.pack(tensors)
    assert state.shape == layout.shape == (1, 1, 4 + 1 + 8, 256)
    torch.testing.assert_close(layout.unpack(state), tensors, rtol=0, atol=0)


def test_safe_warp_matches_safe_mesh_for_random_warps():
    rng = np.random.default_rng(0)
    safe_warp = SafeWarp()
    for _ in range(200):
        crop = rng.choice([0.5, 1, rng.uniform(0.5, 1)])
        shift_scale, bend_scale = 10 ** rng.uniform(-2, 1.5, 2)
        warp = rng.normal(0, shift_scale, (2, 1)) + rng.normal(0, bend_scale, (2, MESH_ROWS * MESH_COLUMNS))
        offsets = safe_warp(torch.tensor(warp).float()[None, None], torch.full((1, 1, 1, 1), crop))[0, 0].T.numpy()
        mesh = get_identity_mesh(MESH_ROWS, MESH_COLUMNS, crop) + offsets.reshape(MESH_ROWS, MESH_COLUMNS, 2) / 100
        np.testing.assert_allclose(mesh, compute_safe_mesh(warp, MESH_ROWS, MESH_COLUMNS, crop), atol=2e-6)


@pytest.mark.parametrize(("name", "lookahead", "frame_count"), [("mobile", 0, 10), ("mobile", 7, 3), ("unet", 0, 10)])
def test_single_graph_matches_pair(name, lookahead, frame_count):
    networks = (load_estimator(), load_smoother(None, lookahead, name))
    pair = torch_graphs(*networks)
    single_graph = wrap_single_graph(SingleGraphNetwork(*networks))
    assert single_graph.contract.has_smoothness == pair.contract.has_smoothness
    frames = generate_golden_inputs(pair.contract)[1]["frames"]
    # The last three golden frames are another shot.
    steps = [Step(index, index / 50, 0.8 + index / 100, index / 10) for index in range(frame_count)]
    actual, expected = (run_scenario(graphs, Scenario(5, 4, steps), frames) for graphs in (single_graph, pair))
    assert len(actual) == frame_count
    assert np.abs((actual - expected) * SIZE_1080P).max() < 0.01
