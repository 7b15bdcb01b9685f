from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nndvs import Stabilizer
from nndvs.bundle.reader import Bundle
from nndvs.synthetic.clip import generate_frames


def test_two_stabilizers_share_one_tflite_graphs_across_threads(bundles):
    graphs = Bundle.open(bundles("tflite")).load()
    clips = [list(generate_frames(8, 320, 180, seed=seed)) for seed in range(2)]

    def stabilize_clip(frames):
        return list(map(Stabilizer(graphs).process, frames))

    expected = list(map(stabilize_clip, clips))
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(stabilize_clip, clips)), expected)
