import numpy as np
import pytest

from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.validation.dump import score_stages
from nndvs.validation.golden import Golden, write_arrays
from nndvs.validation.golden_fill import compute_fill_outputs, create_fill_golden
from tests.cli.commands import run_cli, run_cli_checked


@pytest.fixture(scope="module")
def golden():
    return create_fill_golden()


@pytest.mark.parametrize(
    ("constant", "value", "stage"),
    [
        ("alignment.MIN_GAIN_NODE_COUNT", 1e9, "fill_gain"),
        ("history.MAX_GAIN", 10, "fill_gain"),
        ("alignment.MAX_STEP_PX", 0, "fill_displacement"),
        ("history.MAX_DISPLACEMENT", 1, "fill_displacement"),
        ("frame.MIN_TRACKED_CONFIDENCE", 1, "fill_displacement"),
        ("guide.OPACITY_RANGE", (1, 2), "fill_output"),
        ("guide.LEVEL_WEIGHT_RATIO", 10, "fill_output"),
        ("canvas.SEAM_DECAY", 0.1, "fill_output"),
        ("motion.ERROR_SCALE_PX", 1, "fill_output"),
    ],
)
def test_wrong_host_fails(golden, monkeypatch, constant, value, stage):
    monkeypatch.setattr(f"nndvs.runtime.fill.{constant}", value)
    scores = score_stages(golden, compute_fill_outputs(golden.inputs))
    assert stage in [score.stage for score in scores if not score.passed]


def test_rounding_noise_passes(golden):
    noise = np.random.default_rng(0).random(golden.inputs["frames"].shape) < 0.1
    outputs = compute_fill_outputs(golden.inputs | {"frames": golden.inputs["frames"] + noise})
    assert all(score.passed for score in score_stages(golden, outputs))


def test_command_writes_vectors_that_score_dump(tmp_path):
    vectors = tmp_path / "vectors"
    dump = tmp_path / "dump"
    run_cli_checked("golden-fill", "-o", vectors)
    assert run_cli("golden-fill", "-o", vectors).returncode == 1
    golden = Golden.load(vectors)
    dump.mkdir()
    command = ("parity", SHIPPED_BUNDLES / "live", "--dump", dump, "--vectors", vectors)
    assert "has no fill_output.u8" in run_cli(*command).stderr
    write_arrays(dump, golden.index.expected, golden.expected)
    run_cli_checked(*command)
    write_arrays(dump, golden.index.expected, golden.expected | {"fill_output": golden.inputs["frames"]})
    result = run_cli(*command)
    assert result.returncode == 1
    assert "docs/porting-fill.md" in result.stderr
