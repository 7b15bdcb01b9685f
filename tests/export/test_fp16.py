import sys

import numpy as np
import pytest

from nndvs.bundle.reader import Bundle
from nndvs.fp16 import to_fp16


def test_to_fp16_matches_numpy_with_subnormals_flushed():
    fp16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    fp16_values = np.sort(fp16_values[~np.isnan(fp16_values)]).astype(np.float32)
    random_values = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32).view(np.float32)
    ties = (fp16_values[1:] + fp16_values[:-1]) / 2
    values = np.concatenate([fp16_values, ties, random_values, np.float32([65519.99, 65520, -65520])])
    with np.errstate(all="ignore"):
        expected = np.where(np.abs(values) < np.finfo(np.float16).smallest_normal, 0, values.astype(np.float16))
        np.testing.assert_array_equal(to_fp16(values), expected.astype(np.float32))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS runs Core ML natively")
def test_coreml_backend_is_labeled_replay_without_macos(bundles):
    assert Bundle.open(bundles("coreml")).load().backend == "Core ML replay"
