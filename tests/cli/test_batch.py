"""Which files a batch writes, skips and rejects."""

import json
import os
import shutil
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from nndvs.jobs.batch.task import run_task
from nndvs.runtime.loading import SHIPPED_BUNDLES
from nndvs.video import read_frames
from tests.cli.commands import run_cli, run_cli_checked
from tests.video.media import decode_frames, make_video, read_track_codecs


def run_batch(*options, paths=("in", "-o", "out")):
    result = run_cli("batch", *paths, "--mode", "live", "--json", *options)
    summary = json.loads(result.stdout)
    assert result.returncode == (0 if summary["passed"] else 1)
    return {row["input"]: row for row in summary["files"]}


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch")
    (directory / "live/in").mkdir(parents=True)
    make_video(directory / "live/in/a.mkv", count=6)
    run_cli_checked("batch", "in", "-o", "out", "--mode", "live", cwd=directory / "live")
    shutil.copytree(directory / "live", directory / "saved")
    return directory


@pytest.fixture
def record_path(first_run, monkeypatch):
    """Enter a directory with in/a.mkv and its finished output, at their original paths. Return the record's path."""
    shutil.rmtree(first_run / "live")
    monkeypatch.chdir(shutil.copytree(first_run / "saved", first_run / "live"))
    return next(Path("out/.nndvs-batch/finished").iterdir())


def test_mixed_tree_and_rerun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/day 1").mkdir(parents=True)
    unusual_name = (
        os.fsdecode(b"day 1/-[red]\xe9\x1b:.wmv") if os.uname().sysname == "Linux" else "day 1/-[red]\x1b:.wmv"
    )
    make_video(Path("in", unusual_name), count=3, codec="wmv2")
    truncated = make_video(Path("in/truncated.mkv"), count=30)
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size // 2])
    for name in ["text.mp4", "notes.txt", "._hidden.mp4"]:
        Path("in", name).write_text("not a video")
    Path("in/lost.mov").symlink_to("nowhere")
    Path("in/loop").symlink_to(".")

    result = run_cli("batch", "in", "-o", "in/stabilized", "--mode", "buffered", "--jobs", 2)
    assert result.returncode == 1
    assert "1 done, 1 damaged, 2 failed, 2 ignored as not video." in result.stdout
    assert "[3/3]" in result.stderr
    assert "-[red]" in result.stdout and "\x1b:" not in result.stdout + result.stderr
    summary = json.loads(Path("in/stabilized/.nndvs-batch/summary.json").read_text())
    assert summary["ignored"] == ["loop", "notes.txt"]
    rows = {row["input"]: row for row in summary["files"]}
    assert len(decode_frames(Path("in/stabilized", f"{unusual_name}.mp4"))) == rows[unusual_name]["frames"] == 3
    assert (
        f"{30 - len(decode_frames(Path('in/stabilized/truncated.mkv')))} of 30 frames"
        in rows["truncated.mkv"]["message"]
    )
    assert "not a video" in rows["text.mp4"]["message"]
    assert sorted(path.name for path in Path("in/stabilized").iterdir()) == [".nndvs-batch", "day 1", "truncated.mkv"]

    Path("in/text.mp4").unlink()
    Path("in/lost.mov").unlink()
    rows = run_batch("--mode", "buffered", paths=("in", "-o", "in/stabilized"))
    assert [(row["status"], row["seconds"]) for row in rows.values()] == [("skipped", None), ("damaged", None)]


def test_changed_setting_reprocesses_and_matches_stabilize(record_path):
    options = ["--mode", "offline", "--crop", "0.7", "--crf", "0", "--compare"]
    assert run_batch(*options)["a.mkv"]["status"] == "done"
    run_cli_checked("stabilize", "in/a.mkv", "-o", "single.mkv", *options)
    batch_lumas, single_lumas = (
        [frame.planes[0] for frame in read_frames(Path(name))] for name in ("out/a.mkv", "single.mkv")
    )
    assert np.shape(batch_lumas) == (6, 48, 128)
    assert np.array_equal(batch_lumas, single_lumas)
    assert "skipped" in run_cli_checked("batch", "in", "-o", "out", *options[2:]).stdout  # Offline is the default.


@pytest.mark.parametrize("options", [[], ["--crop", "0.7"]])
def test_reused_name_requires_force(record_path, options):
    make_video(Path("in/a.mkv"), count=4)
    before = Path("out/a.mkv").read_bytes(), record_path.read_bytes()
    assert "made from another video" in run_batch(*options)["a.mkv"]["message"]
    assert (Path("out/a.mkv").read_bytes(), record_path.read_bytes()) == before


def test_equal_size_and_mtime_do_not_permit_replacement(record_path):
    source = Path("in/a.mkv")
    status = source.stat()
    source.write_bytes(source.read_bytes()[:-1] + bytes([source.read_bytes()[-1] ^ 1]))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "made from another video" in run_batch("--crop", "0.7")["a.mkv"]["message"]


def test_input_replaced_after_check_requires_force(record_path, monkeypatch):
    def replace_and_run(task, job_count):
        make_video(task.source, count=4)
        return run_task(task, job_count)

    monkeypatch.setattr("nndvs.jobs.batch.pools.run_task", replace_and_run)
    assert "made from another video" in run_batch("--crop", "0.7")["a.mkv"]["message"]
    assert len(decode_frames(Path("out/a.mkv"))) == 6


def test_touched_or_moved_input_is_same_video(record_path):
    os.utime("in/a.mkv", (1, 1))
    assert run_batch()["a.mkv"]["status"] == "skipped"
    Path("in").rename("moved")
    assert run_batch("--crop", "0.7", paths=("moved", "-o", "out"))["a.mkv"]["status"] == "done"


def test_partial_copy_is_reprocessed_when_complete(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    source = make_video(Path("in/a.mkv"), count=30)
    content = source.read_bytes()
    os.truncate(source, len(content) // 2)
    assert run_batch()["a.mkv"]["status"] == "damaged"
    source.write_bytes(content)
    assert run_batch()["a.mkv"]["status"] == "done"
    assert len(decode_frames(Path("out/a.mkv"))) == 30


@pytest.mark.parametrize("result_count", [0, 1, 2])
def test_bundle_benchmark_results_cause_no_rerun(record_path, result_count):
    """The record has the digest of every file in the bundle, when it held `result_count` of its two results."""
    bundle = shutil.copytree(SHIPPED_BUNDLES / "live", Path("bundle"), ignore=shutil.ignore_patterns("phones"))
    (bundle / "phones").mkdir()
    digests = []
    for index, name in enumerate(["b.json", "a.json", None]):
        hashes = [sha256(file.read_bytes()).hexdigest() for file in sorted(bundle.rglob("*")) if file.is_file()]
        digests.append(sha256("".join(hashes).encode()).hexdigest())
        if name:
            (bundle / "phones" / name).write_text(name)
            os.utime(bundle / "phones" / name, (index, index))
    record = json.loads(record_path.read_text())
    record["settings"]["bundle"] = digests[result_count]
    record_path.write_text(json.dumps(record))
    assert run_batch("--bundle", bundle)["a.mkv"]["status"] == "skipped"
    shutil.rmtree(bundle / "phones")
    assert run_batch("--bundle", bundle)["a.mkv"]["status"] == "skipped"


def test_permissions_are_limited_by_inputs(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    Path("in/private").mkdir(parents=True, mode=0o700)
    for name, mode in {"public.mp4": 0o644, "secret.mp4": 0o600, "private/a.mp4": 0o644}.items():
        make_video(Path("in", name), count=2).chmod(mode)
    run_batch()
    expected = {".": 0o755, "private": 0o700, ".nndvs-batch/summary.json": 0o600}
    for name, mode in {"public.mp4": 0o644, "secret.mp4": 0o600, "private/a.mp4": 0o600}.items():
        expected |= {name: mode, f".nndvs-batch/finished/{sha256(name.encode()).hexdigest()}.json": mode}
    assert {name: Path("out", name).stat().st_mode & 0o777 for name in expected} == expected
    run_batch(paths=("in/private", "-o", "new"))
    assert Path("new").stat().st_mode & 0o777 == 0o700


def test_deleted_output_is_reprocessed_and_bundle_is_compared_by_content(record_path):
    Path("out/a.mkv").unlink()
    shutil.copytree(SHIPPED_BUNDLES / "live", "bundle")
    assert run_batch("--bundle", "bundle")["a.mkv"]["status"] == "done"
    assert run_batch("--bundle", SHIPPED_BUNDLES / "live")["a.mkv"]["status"] == "skipped"
    with Path("bundle/manifest.json").open("a") as manifest:
        manifest.write("\n")
    assert run_batch("--bundle", "bundle")["a.mkv"]["status"] == "done"


def test_copied_directories_are_skipped(record_path):
    for name in ("in", "out"):
        shutil.copytree(name, f"copy/{name}", copy_function=shutil.copyfile)
    assert run_batch(paths=("copy/in", "-o", "copy/out"))["a.mkv"]["status"] == "skipped"


def test_reads_record_without_newer_options(record_path):
    stored = json.loads(record_path.read_text())
    assert record_path.name == "b6433e76a56156718e923ccafa0e2e5a2c35200ec065847c56400790d5ea27af.json"
    fingerprints = {
        key: {field: stored[key][field] for field in ("size", "mtime_ns", "sha256")} for key in ("source", "output")
    }
    record = {"format_version": 1, "source_path": "/old/a.mkv", "settings": {"mode": "live"}, **fingerprints}
    record_path.write_text(json.dumps(record | {"replaced": None, "frames": 77, "notes": [], "missing": None}))
    row = run_batch()["a.mkv"]
    assert (row["status"], row["frames"]) == ("skipped", 77)


def test_recovers_from_crash_between_record_and_commit(record_path):
    previous_output = Path("out/a.mkv").read_bytes()
    run_batch("--crop", "0.6")
    Path("out/a.mkv").write_bytes(previous_output)
    assert run_batch("--crop", "0.6")["a.mkv"]["status"] == "done"
    assert Path("out/a.mkv").read_bytes() != previous_output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: Path("out/a.mkv").write_text("my edit"), "has changed since"),
        (lambda record: record.unlink(), "not written by a batch"),
        (lambda record: record.write_text("{"), "not written by a batch"),
        (lambda record: record.write_text("[]"), "not written by a batch"),
        (lambda record: record.write_text('{"format_version": 1}'), "not written by a batch"),
        (lambda record: record.write_text('{"format_version": 2}'), "A newer nndvs"),
        (lambda record: os.truncate("in/a.mkv", 9000), "another video"),
    ],
)
def test_preserves_unrecognized_output(record_path, change, message):
    change(record_path)
    output = Path("out/a.mkv").read_bytes()
    row = run_batch()["a.mkv"]
    assert row["status"] == "failed"
    assert message in row["message"] and "--force" in row["message"]
    assert Path("out/a.mkv").read_bytes() == output


def test_damaged_result_does_not_replace_complete_output(record_path, monkeypatch):
    monkeypatch.setattr("nndvs.jobs.batch.pools.run_task", lambda *job: run_task(*job) | {"missing": "1 frame"})
    output = Path("out/a.mkv").read_bytes()
    assert "is now damaged" in run_batch("--crop", "0.7")["a.mkv"]["message"]
    assert Path("out/a.mkv").read_bytes() == output


def test_same_name_from_other_directory_requires_force(record_path):
    Path("other").mkdir()
    make_video(Path("other/a.mkv"), count=2)
    assert "made from another video" in run_batch(paths=("other", "-o", "out"))["a.mkv"]["message"]
    assert len(decode_frames(Path("out/a.mkv"))) == 6
    run_batch("--force", "--codec", "vp9", paths=("other", "-o", "out"))
    assert (len(decode_frames(Path("out/a.mkv"))), read_track_codecs(Path("out/a.mkv"))) == (2, ["vp9"])


def test_rejects_output_name_collision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    make_video(Path("in/a.webm"), count=2, codec="libvpx")
    make_video(Path("in/a.webm.mp4"), count=3)
    assert "also the output of a.webm.mp4" in run_batch("--codec", "h264", "--force")["a.webm"]["message"]
    assert len(decode_frames(Path("out/a.webm.mp4"))) == 3


def test_never_replaces_input(record_path):
    Path("out/a.mkv").unlink()
    os.link("in/a.mkv", "out/a.mkv")
    assert "also an input" in run_batch("--force")["a.mkv"]["message"]


def test_rejects_concurrent_batch(record_path):
    with FileLock("out/.nndvs-batch/lock"):
        assert "Another batch is writing" in run_cli("batch", "in", "-o", "out").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "-o", "new"], "not a directory"),
        (["in/a.mkv", "-o", "new"], "nndvs stabilize"),
        (["out/.nndvs-batch", "-o", "new"], "Found no video"),
        (["in", "-o", "in/../in", "--force"], "the input directory"),
        (["in", "-o", "out/a.mkv"], "is a file"),
        (["in", "-o", "new", "--preset", "quick"], "Unknown preset"),
        (["in", "-o", "new", "--codec", "h266"], "Choose one of"),
        (["in", "-o", "new", "--bundle", "in"], "not a bundle"),
        (["in", "-o", "new", "--scheduler", "nonsense://127.0.0.1"], "Cannot reach a Dask scheduler"),
    ],
)
def test_invalid_arguments_fail_once(record_path, arguments, message):
    before = read_files()
    result = run_cli("batch", *arguments, "--json")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert read_files() == before
