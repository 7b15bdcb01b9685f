"""A note reports a file in which most frames cannot be tracked."""

import json

import numpy as np
import pytest

from nndvs.jobs.stabilize import stabilize_file
from tests.cli.commands import run_cli_checked
from tests.scenes import generate_tremor, render_frames
from tests.video.media import make_video

FEATURELESS_FRAME = np.full((180, 320, 3), 120, np.uint8)


@pytest.mark.parametrize("mode", ["live", "buffered", "offline"])
@pytest.mark.parametrize(
    ("shake_px", "featureless_count", "expected_notes"),
    [(0, 0, []), (3, 3, []), (3, 8, ["Camera motion could not be tracked in 80% of the frames"])],
    ids=["tripod", "mostly_tracked", "mostly_untracked"],
)
def test_notes_tracking_failure(tmp_path, mode, shake_px, featureless_count, expected_notes):
    frames = render_frames(generate_tremor(11 - featureless_count, size_px=shake_px), size=(320, 180))
    source = make_video(tmp_path / "in.mp4", frames=frames + [FEATURELESS_FRAME] * featureless_count)
    notes = stabilize_file(source, tmp_path / "out.mp4", mode=mode).notes
    assert [note.partition(",")[0] for note in notes] == expected_notes


def test_batch_summary_has_note(tmp_path):
    (tmp_path / "in").mkdir()
    make_video(tmp_path / "in/a.mp4", frames=[FEATURELESS_FRAME] * 3)
    result = run_cli_checked("batch", "in", "-o", "out", "--mode", "live", cwd=tmp_path)
    assert "a.mp4: Camera motion could not be tracked in 100%" in result.stdout
    [file] = json.loads((tmp_path / "out/.nndvs-batch/summary.json").read_text())["files"]
    assert "could not be tracked" in file["notes"][0]
