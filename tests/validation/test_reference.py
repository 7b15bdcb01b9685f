"""Selection of the float weights that a bundle is compared with."""

import json
import shutil
from pathlib import Path

import pytest

from nndvs.bundle.reader import MANIFEST_NAME, REFERENCE_DIRECTORY
from nndvs.errors import ArgumentError
from nndvs.evaluation.testing import assert_parity
from nndvs.models import weights


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """A bundle of release 0.1.0, which has no reference weights, and the weights that it was exported from."""
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(Path(__file__).with_name("bundle-0.1.0.tar.xz"), directory, filter="data")
    return directory


def measure_parity(bundle, **options):
    (result,) = assert_parity(bundle, frames=20, simulate=False, **options)
    return result.metrics


def test_bundle_reference_needs_no_shipped_weights(bundles, tmp_path, monkeypatch):
    bundle = bundles("onnx", "fp32")
    monkeypatch.setattr(weights, "SHIPPED_WEIGHTS", tmp_path)
    assert measure_parity(bundle).closed_loop.p99_px < 0.01


def test_bundle_without_reference_uses_matching_shipped_weights(bundles, copy_of):
    bundle = copy_of(bundles("onnx", "fp32"))
    shutil.rmtree(bundle / REFERENCE_DIRECTORY)
    manifest = json.loads((bundle / MANIFEST_NAME).read_text())
    manifest["sha256"] = {file: digest for file, digest in manifest["sha256"].items() if (bundle / file).exists()}
    (bundle / MANIFEST_NAME).write_text(json.dumps(manifest))
    assert measure_parity(bundle).closed_loop.p99_px < 0.01


def test_old_bundle_uses_named_weights(release_directory):
    metrics = measure_parity(
        release_directory / "live",
        estimator_weights=release_directory / "weights/estimator.safetensors",
        smoother_weights=release_directory / "weights/smoother.safetensors",
    )
    assert max(metrics.smoother.p99_px, metrics.closed_loop.p99_px) < 0.01


def test_old_bundle_without_its_weights_gives_remedy(release_directory):
    with pytest.raises(ArgumentError, match=r"no reference weights.* --(estimator|smoother)-weights.* --golden"):
        measure_parity(release_directory / "live")
    (result,) = assert_parity(release_directory / "live", golden=True, simulate=False)
    assert result.metrics.get_stage("warp").error < 0.01


def test_different_weights_are_not_reported_as_faulty_export(bundles, tmp_path):
    smoother = weights.load_smoother()
    smoother.mode_gains += 0.5
    weights.save_weights(smoother, tmp_path / "other.safetensors", {})
    with pytest.raises(ArgumentError, match="Omit --smoother-weights"):
        measure_parity(bundles("onnx", "fp32"), smoother_weights=tmp_path / "other.safetensors")
