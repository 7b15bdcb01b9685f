"""The size, range, metadata and mesh options of `nndvs batch`."""

import json
from pathlib import Path

import pytest

from nndvs.jobs.batch.records import describe_settings
from nndvs.jobs.settings import Settings
from nndvs.video import probe
from tests.cli.commands import run_cli
from tests.video.media import make_video


def run_batch(*arguments):
    [file] = json.loads(run_cli("batch", "in", "--json", *arguments).stdout)["files"]
    return file


@pytest.mark.parametrize("options", [{"size": "720p"}, {"start": 1}, {"end": 1}, {"strip_metadata": True}])
def test_each_option_changes_record(options):
    assert describe_settings(Settings(**options)) != describe_settings(Settings())


def test_equal_values_give_same_record():
    stored = json.loads(json.dumps(describe_settings(Settings(size=(64, 48), start=90))))
    assert stored == describe_settings(Settings(size="64X48", start="1:30"))


def test_saves_and_loads_directory_of_meshes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/day").mkdir(parents=True)
    make_video(tmp_path / "in/day/a.mp4", count=4, tags={"title": "Secret"})
    mesh_path = Path("meshes/day/a.mp4.json")
    save = ["-o", "out", "--mode", "live", "--start", "0.04", "--save-mesh", "meshes"]
    assert [run_batch(*save)["status"] for _ in range(2)] == ["done", "skipped"]
    mesh_path.unlink()
    assert run_batch(*save)["status"] == "done"

    load = ["-o", "small", "--load-mesh", "meshes", "--size", "24p", "--strip-metadata"]
    assert [run_batch(*load)["status"] for _ in range(2)] == ["done", "skipped"]
    assert (probe("small/day/a.mp4").width, probe("small/day/a.mp4").frame_count) == (32, 3)
    assert b"Secret" not in Path("small/day/a.mp4").read_bytes()

    mesh_path.write_text("edited")
    assert "not a mesh file" in run_batch(*load)["message"]
    assert "has changed since" in run_batch(*save)["message"]
    assert mesh_path.read_text() == "edited"


def test_longer_range_of_damaged_input_replaces_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    source = make_video(tmp_path / "in/a.mkv", count=30, options={"bf": "0"})
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    assert run_batch("-o", "out", "--mode", "live", "--end", "0.04")["status"] == "done"
    assert run_batch("-o", "out", "--mode", "live")["status"] == "damaged"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--load-mesh", ".", "--backend", "ort-cpu"], "--load-mesh runs no model. Omit --backend."),
        (["--save-mesh", "a.mp4/meshes"], "Cannot write a.mp4/meshes: Not a directory. Choose a writable directory."),
    ],
)
def test_invalid_mesh_option_fails_before_any_file(tmp_path, options, message):
    make_video(tmp_path / "a.mp4", count=1)
    result = run_cli("batch", ".", "-o", "out", *options, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, f"Error: {message}\n")
    assert not (tmp_path / "out").exists()
