"""`MotionStream`, with the shipped graphs."""

from dataclasses import replace

import numpy as np
import pytest

from nndvs import Stabilizer
from nndvs.runtime.image import Image
from nndvs.runtime.loading import load_graphs
from nndvs.runtime.stream import MotionStream
from nndvs.synthetic.clip import generate_frames

FRAMES = list(generate_frames(10, 256, 144))
GRAY_FRAMES = [Image(frame).downsample_gray(256, 144) for frame in FRAMES]


@pytest.fixture(scope="module")
def graphs():
    return load_graphs(None, "buffered")


@pytest.mark.parametrize("frame_count", [0, 3, 10])
def test_each_warp_uses_aspect_of_its_own_frame(graphs, frame_count):
    actual = []

    def run_smoother(inputs):
        actual.append(inputs["aspect"].item())
        return graphs.smoother(inputs)

    stream = MotionStream(replace(graphs, smoother=run_smoother))
    expected = [1 + index / 8 for index in range(frame_count)]
    steps = [stream.push(gray, None, 0.9, aspect) for gray, aspect in zip(GRAY_FRAMES, expected, strict=False)]
    warps = [*(step.warp for step in steps if step.warp is not None), *stream.drain(0.9)]
    assert len(warps) == frame_count
    assert actual == expected


def test_meshes_equal_those_of_stabilizer(graphs):
    stabilizer = Stabilizer(graphs)
    results = [*(stabilizer.compute_mesh(Image(frame), None) for frame in FRAMES), *stabilizer.drain_meshes()]
    expected = [task.mesh for task in filter(None, results)]
    stream = MotionStream(graphs)
    warps = [*(stream.push(gray, None, 0.9, 16 / 9).warp for gray in GRAY_FRAMES), *stream.drain(0.9)]
    assert np.array_equal([stream.compute_mesh(warp, 0.9) for warp in warps if warp is not None], expected)
