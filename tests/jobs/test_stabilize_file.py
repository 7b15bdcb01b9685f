"""The Python interface of a whole-file job."""

import inspect
import subprocess
import sys
import threading
from dataclasses import fields

import pytest

from nndvs import ArgumentError, OutputError, Progress, StabilizeResult, VideoError, stabilize_file
from nndvs.cli.video import stabilize
from nndvs.jobs.settings import Settings
from nndvs.video import find_videos, read_frames
from nndvs.video.read import Reader
from tests.jobs.footage import generate_input_frames
from tests.video.media import make_video


@pytest.fixture
def source(tmp_path):
    return make_video(tmp_path / "in.mp4", frames=generate_input_frames(3, bar_px=20))


def test_has_every_option_of_command_with_same_default():
    function, command = (inspect.signature(callable).parameters for callable in (stabilize_file, stabilize))
    assert {name: parameter.default for name, parameter in function.items()} == {"progress": None} | {
        name: parameter.default for name, parameter in command.items()
    }


def test_passes_every_setting(monkeypatch):
    monkeypatch.setattr("nndvs.jobs.stabilize.Settings", dict)
    monkeypatch.setattr("nndvs.jobs.stabilize.run_job", lambda source, output, settings, **_: settings)
    assert stabilize_file("in.mp4", "out.mp4") == {field.name: field.default for field in fields(Settings)}


def test_reports_progress_and_result_and_prints_nothing(source, tmp_path, capfd):
    reports = []
    result = stabilize_file(
        str(source), tmp_path / "out.mp4", progress=lambda report: reports.append((report, threading.get_ident()))
    )
    stages = ["Detecting bars", "Measuring", "Stabilizing"]
    assert reports == [(Progress(stage, count, 3), threading.get_ident()) for stage in stages for count in range(4)]
    notes = ["Found bars around a 256x104 image. Only the image was stabilized."]
    assert result == StabilizeResult(frames=3, notes=notes, missing=None, size=(256, 144), crop=0.9)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("mode", "error"), [("live", KeyError), ("offline", OSError), ("rgb", KeyboardInterrupt)])
def test_error_in_callback_cancels_job(source, tmp_path, mode, error):
    def cancel(progress):
        if progress[:2] == ("Stabilizing", 2):
            raise error("cancel")

    mesh_path = None if mode == "rgb" else tmp_path / "mesh.json"
    with pytest.raises(error, match="cancel"):
        stabilize_file(source, tmp_path / "out.mp4", mode=mode, save_mesh=mesh_path, progress=cancel)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("nndvs")]
    assert list(tmp_path.iterdir()) == [source]


def test_decodes_once_if_frames_fit_in_memory(tmp_path, monkeypatch):
    source = make_video(tmp_path / "in.mkv", frames=generate_input_frames(5, bar_px=20))  # It has no frame count.
    readers = []
    decode_frames = Reader.decode_frames
    monkeypatch.setattr(Reader, "decode_frames", lambda reader: readers.append(reader) or decode_frames(reader))
    stabilize_file(source, tmp_path / "cached.mp4")
    assert len(readers) == 1
    monkeypatch.setattr("nndvs.video.passes.MAX_CACHE_BYTES", 300_000)
    stabilize_file(source, tmp_path / "decoded.mp4")
    assert len(readers) == 1 + 3
    assert (tmp_path / "cached.mp4").read_bytes() == (tmp_path / "decoded.mp4").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "fast"},
        {"crop": "0.9"},
        {"interpolation": "nearest"},
        {"size": 1080},
        {"start": "soon"},
        {"start": 2, "end": 1},
        {"end": 0},
        {"progress": True},
        {"strip_metadata": "no"},
    ],
)
def test_rejects_invalid_argument(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        stabilize_file("in.mp4", "out.mp4", **options)


@pytest.mark.parametrize("name", ["frame%04d.png", "frame%d.JPG", "*.png", "frame####.exr", "frame0001.png", "."])
def test_image_sequence_is_named(tmp_path, name):
    make_video(tmp_path / "frame0001.png", count=1, codec="png", pix_fmt="rgb24", muxer_options={"update": "1"})
    with pytest.raises(VideoError, match="image sequences are not read"):
        stabilize_file(tmp_path / name, tmp_path / "out.mp4", save_mesh=tmp_path / "mesh.json")
    with pytest.raises(VideoError, match="image sequences are not read"):
        next(read_frames(*find_videos([tmp_path / name])))


def test_rejects_null_character_in_output_path(source, tmp_path):
    with pytest.raises(OutputError, match="null character"):
        stabilize_file(source, tmp_path / "a\0.mp4")
    with pytest.raises(OutputError, match="null character"):
        stabilize_file(source, tmp_path / "out.mp4", save_mesh=tmp_path / "a\0.json")


def test_input_deleted_between_passes_raises_video_error(source, tmp_path, monkeypatch):
    monkeypatch.setattr("nndvs.video.passes.MAX_CACHE_BYTES", 0)
    with pytest.raises(VideoError, match="changed while it was read"):
        stabilize_file(source, tmp_path / "out.mp4", progress=lambda _: source.unlink(missing_ok=True))
    assert not list(tmp_path.iterdir())


def test_imports_are_lazy():
    program = (
        "import sys, nndvs; print('numpy' in sys.modules); from nndvs import stabilize_file;"
        "print(sorted({'torch', 'scipy', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "[]"]


def test_only_first_model_load_redirects_stderr():
    program = (
        "import os; from nndvs import Stabilizer; Stabilizer(); del os.dup2; Stabilizer(); Stabilizer(mode='buffered')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
