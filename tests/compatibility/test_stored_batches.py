"""Batch records of commit 39d8480. Paths and modification times differ from the recorded ones, so hashes decide."""

import json
import shutil

import pytest

from nndvs.video import count_frames
from tests.cli.commands import run_cli_checked
from tests.compatibility.cases import BATCH_OPTIONS

OUTPUT_NAME = "day 1/a.y4m.mp4"


def run_batch(output_directory, options):
    result = run_cli_checked("batch", "batch-input", "-o", output_directory, *options.split(), "--json")
    return [(file["output"], file["status"], file["frames"]) for file in json.loads(result.stdout)["files"]]


@pytest.mark.parametrize("case", BATCH_OPTIONS)
def test_finished_video_is_skipped(case, tmp_path):
    output_directory = shutil.copytree(f"batches/{case}", tmp_path / "output")
    content = (output_directory / OUTPUT_NAME).read_bytes()
    assert run_batch(output_directory, BATCH_OPTIONS[case]) == [(OUTPUT_NAME, "skipped", 4)]
    assert (output_directory / OUTPUT_NAME).read_bytes() == content


def test_changed_option_replaces_recorded_output_without_force(tmp_path):
    output_directory = shutil.copytree("batches/default", tmp_path / "output")
    assert run_batch(output_directory, "--crop 0.8") == [(OUTPUT_NAME, "done", 4)]
    assert count_frames(output_directory / OUTPUT_NAME) == 4
