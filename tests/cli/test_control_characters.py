"""Text from files never reaches the terminal as control characters."""

import json
import shutil

import pytest

from nndvs.progress import create_progress_bar
from nndvs.runtime.loading import SHIPPED_BUNDLES
from tests.cli.commands import run_cli, run_cli_checked
from tests.video.media import make_video

NAME = "é\u202fa\x1b]0;b\x07\x9b\r\n\u202e.mp4"
EXPECTED = "é\u202fa?]0;b?????.mp4"


def test_sanitizes_file_name_in_error_and_result(tmp_path):
    assert EXPECTED in run_cli("stabilize", NAME, "-o", "out.mp4", cwd=tmp_path).stderr
    make_video(tmp_path / "in.mp4", count=2)
    assert EXPECTED in run_cli_checked("stabilize", "in.mp4", "-o", NAME, "--mode", "live", cwd=tmp_path).stdout


@pytest.mark.parametrize("argument", [NAME, f"--{NAME}"])
def test_sanitizes_file_name_in_usage_error(argument):
    result = run_cli("stabilize", "a.mp4", argument, "-o", "out.mp4")
    assert result.returncode == 2
    assert "\x1b]" not in result.stderr and "\x9b" not in result.stderr


def test_sanitizes_manifest_entry(tmp_path):
    bundle = shutil.copytree(SHIPPED_BUNDLES / "live", tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["sha256"][NAME] = "0" * 64
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    result = run_cli("inspect", bundle, "--rules-only")
    assert result.returncode == 1
    assert "\x1b" not in result.stderr and result.stderr.count("\n") == 1


def test_sanitizes_progress_description(capsys):
    with create_progress_bar() as bar:
        bar.add_task(NAME)
    assert EXPECTED in capsys.readouterr().err
