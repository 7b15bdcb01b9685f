"""The networks do not depend on values in fp16's subnormal range. Nothing is rounded here, so only flushing shows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nndvs.models.contract import torch_graphs
from nndvs.models.weights import load_estimator, load_smoother
from nndvs.runtime.stream import Motion, MotionSmoother
from nndvs.validation.closed_loop import Clip, compute_mesh_error, generate_clip, run_closed_loop

TOLERANCE_PX = 0.02
MAX_PRODUCT_COUNT = 100_000  # larger layers are too slow to expand


def flush_subnormals(values):
    return F.hardshrink(values, torch.finfo(torch.float16).smallest_normal)


class FlushToZero(TorchFunctionMode):
    """Flushes every op's result, and each product inside a small linear layer."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is F.linear and result.numel() * args[1].shape[1] <= MAX_PRODUCT_COUNT:
            products = args[0][..., None, :] * args[1]
            result = result - (products - flush_subnormals(products)).sum(-1)
        return flush_subnormals(result) if torch.is_tensor(result) and result.is_floating_point() else result


def enable_flushing(graph):
    def run_graph(inputs):
        with FlushToZero():
            return graph(inputs)

    return run_graph


@pytest.mark.parametrize(
    ("strength", "exposure"), [(0, 1), (0.1, 1), (0.7, 0.03), (2.5, 1)], ids=["dolly", "calm", "dark", "high-motion"]
)
def test_flushing_preserves_estimated_motion(strength, exposure):
    graphs = torch_graphs(load_estimator(), load_smoother())
    clip = generate_clip(graphs.contract.frame_size, 6, strength, 3)
    clip = Clip([np.round(frame * exposure) for frame in clip.frames], clip.timestamps_s)
    expected = run_closed_loop(graphs, clip).motions
    actual = run_closed_loop(replace(graphs, estimator=enable_flushing(graphs.estimator)), clip).motions
    assert np.abs(expected).max() > 0.01
    assert compute_mesh_error(actual, expected).p99_px < TOLERANCE_PX


@pytest.mark.parametrize("fps", [30, 60])
@pytest.mark.parametrize(("name", "lookahead"), [("mobile", 0), ("mobile", 7), ("unet", 0)])
def test_flushing_preserves_warp_at_low_motion(name, lookahead, fps):
    graphs = torch_graphs(load_estimator(), load_smoother(lookahead=lookahead, name=name))
    shifts = np.random.default_rng(0).normal(0.002, 0.002, (24, 2, 1))
    motions = [Motion(np.repeat(shift, 63, 1), 1, 1 / fps) for shift in shifts]

    def compute_warps(graphs):
        smooth = MotionSmoother(graphs)
        return np.array([smooth(motion, 0.9, 16 / 9) for motion in motions][lookahead:])

    actual = compute_warps(replace(graphs, smoother=enable_flushing(graphs.smoother)))
    assert compute_mesh_error(actual, compute_warps(graphs)).p99_px < TOLERANCE_PX
