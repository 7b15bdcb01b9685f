import json

import av
import numpy as np
import pytest

from nndvs.backends.ort_cuda import has_cuda
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.video import read_frames
from tests.cli.commands import run_cli, run_cli_checked
from tests.export import commands
from tests.scenes import compute_jitter, generate_tremor, render_frames, track_shifts
from tests.video.media import make_video

RGB_BUNDLE = SHIPPED_BUNDLES / "rgb"


def test_stabilizes_without_torch_and_preserves_timestamps_depth_and_audio(tmp_path):
    ticks = [0, 1, 2, 4, *range(5, 21)]
    frames = render_frames(generate_tremor(20, fps=20, size_px=4), size=(320, 180))
    source = make_video(
        tmp_path / "in.mp4", frames=frames, ticks=ticks, codec="libx265", pix_fmt="yuv420p10le", audio=["aac"]
    )
    output = tmp_path / "out.mp4"
    result = commands.run_nndvs("stabilize", source, "-o", output, "--mode", "rgb", without=["torch", "onnxscript"])
    assert result.returncode == 0, result.stderr
    before, after = (list(read_frames(path)) for path in (source, output))
    assert [(frame.timestamp_s, frame.bit_depth) for frame in after] == [(tick / 25, 10) for tick in ticks]
    input_jitter, output_jitter = (
        compute_jitter(track_shifts([(frame.planes[0] >> 2).astype(np.uint8) for frame in clip[3:-3]]))
        for clip in (before, after)
    )
    assert output_jitter < 0.4 * input_jitter
    with av.open(output) as file:
        assert len(file.streams.audio) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_bundle_selects_mode_for_shortest_clips(tmp_path, count):
    source = make_video(tmp_path / "in.mp4", frames=render_frames(generate_tremor(count), size=(90, 160)))
    run_cli_checked("stabilize", source, "-o", tmp_path / "out.mp4", "--bundle", RGB_BUNDLE, "--crf", 0)
    before, after = (
        [frame.planes[0].astype(int) for frame in read_frames(path)] for path in (source, tmp_path / "out.mp4")
    )
    assert np.array_equal(before, after)


def test_batch_records_passes(tmp_path):
    (tmp_path / "in").mkdir()
    make_video(tmp_path / "in/a.mp4", count=3)
    batch = ["batch", tmp_path / "in", "-o", tmp_path / "out", "--mode", "rgb", "--json"]
    runs = [run_cli(*batch, *extra_options) for extra_options in ([], [], ["--passes", 1])]
    statuses = [json.loads(run.stdout)["files"][0]["status"] for run in runs]
    assert statuses[:2] == ["done", "skipped"] and statuses[2] != "skipped"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mode", "rgb", "--crop", 0.9], "keeps the whole frame"),
        (["--bundle", RGB_BUNDLE, "--smoother", "unet"], "uses no smoother"),
        (["--mode", "rgb", "--tripod"], "--mode offline"),
        (["--mode", "rgb", "--passes", 0], "from 1 to 8"),
        (["--passes", 2], "Pass --mode rgb"),
        (["--mode", "live", "--device", "cuda"], "Pass --mode rgb"),
        (["--mode", "offline", "--bundle", RGB_BUNDLE], "holds the RGB regressor"),
        pytest.param(
            ["--mode", "rgb", "--device", "cuda"],
            "onnxruntime-gpu",
            marks=pytest.mark.skipif(has_cuda(), reason="has CUDA"),
        ),
    ],
)
def test_rejects_conflicting_options(tmp_path, options, message):
    source = make_video(tmp_path / "in.mp4", count=1)
    assert message in commands.get_error_line(run_cli("stabilize", source, "-o", tmp_path / "out.mp4", *options))
    assert list(tmp_path.iterdir()) == [source]
