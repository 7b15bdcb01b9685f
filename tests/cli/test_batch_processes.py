"""Batches whose processes are interrupted or killed, locally and on a real Dask cluster."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.cli.commands import start_cli, wait_until
from tests.video.media import decode_frames, make_video

FRAME_COUNT = 60
BATCH_DOC = Path(__file__).parents[2] / "docs/batch.md"


class Batch:
    def __init__(self, directory, names):
        self.input_directory = directory / "in"
        self.output_directory = directory / "out"
        self.input_directory.mkdir()
        for name in names:
            make_video(self.input_directory / name, count=FRAME_COUNT)

    def start(self, *options):
        return start_cli(
            "batch", self.input_directory, "-o", self.output_directory, "--mode", "live", "--json", *options
        )

    def list_temporary_directories(self):
        """Output files are opened lazily, so this lists their temporary directories."""
        with suppress(FileNotFoundError):
            return list(self.output_directory.glob(".nndvs-batch/work-*/*/.nndvs-*"))

    def suspend_child(self, parent):
        """Suspend and return the child of `parent` during its job, so that tests do not depend on timing."""
        wait_until(lambda: self.list_temporary_directories() and psutil.Process(parent.pid).children())
        [child] = psutil.Process(parent.pid).children()
        child.suspend()
        return child

    def count_output_frames(self):
        assert not list(self.output_directory.glob(".nndvs-batch/work-*"))
        return {
            path.name: len(decode_frames(path))
            for path in self.output_directory.iterdir()
            if path.name != ".nndvs-batch"
        }


def wait_for_summary(job):
    rows = json.loads(job.communicate(timeout=120)[0])["files"]
    return job.returncode, [row["status"] for row in rows], " ".join(row["message"] or "" for row in rows)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_repeated_crash_fails_only_its_file(tmp_path):
    batch = Batch(tmp_path, ["a.mp4"])
    make_video(batch.input_directory / "b.mp4", count=2)
    job = batch.start("--jobs", 1)
    killed = []
    for _ in range(2):
        [child] = wait_until(
            lambda: [child for child in psutil.Process(job.pid).children() if is_new_child(child, killed)]
        )
        child.kill()
        killed.append(child)
    code, statuses, messages = wait_for_summary(job)
    assert (code, statuses, batch.count_output_frames()) == (1, ["failed", "done"], {"b.mp4": 2})
    assert "signal 9" in messages


def is_new_child(process, seen):
    with suppress(psutil.Error):
        return process not in seen and "nndvs.jobs.batch.child" in process.cmdline()


def test_sigint_prints_summary_and_cleans_up(tmp_path):
    batch = Batch(tmp_path, ["a.mp4", "b.mp4"])
    job = batch.start("--jobs", 1)
    child = batch.suspend_child(job)
    os.killpg(job.pid, signal.SIGINT)
    child.resume()
    assert wait_for_summary(job)[:2] == (130, ["stopped", "stopped"])
    assert has_exited(child)
    assert batch.count_output_frames() == {}


def test_sighup_stops_child_and_cleans_up(tmp_path):
    batch = Batch(tmp_path, ["a.mp4"])
    job = batch.start()
    child = batch.suspend_child(job)
    os.killpg(job.pid, signal.SIGHUP)
    with suppress(psutil.NoSuchProcess):
        child.resume()
    job.communicate(timeout=120)
    assert job.returncode == 128 + signal.SIGHUP
    assert has_exited(child)
    assert batch.count_output_frames() == {}


def test_rerun_after_sigkill_cleans_up_and_preserves_new_file(tmp_path):
    batch = Batch(tmp_path, ["a.mp4"])
    job = batch.start()
    batch.suspend_child(job)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    [stale_directory] = batch.list_temporary_directories()
    assert not (batch.output_directory / "a.mp4").exists()

    job = batch.start()
    wait_until(lambda: not stale_directory.exists())
    child = batch.suspend_child(job)
    make_video(batch.output_directory / "a.mp4", count=2)
    child.resume()
    assert "appeared or changed during the batch" in wait_for_summary(job)[2]
    assert batch.count_output_frames() == {"a.mp4": 2}


@contextmanager
def start_dask(*arguments):
    """Start a Dask process on the loopback interface, with the dashboard options that the docs give."""
    documented = re.search(rf"dask {arguments[0]} .*(--no-dashboard --dashboard-address \S+)", BATCH_DOC.read_text())
    options = ["--host", "127.0.0.1", *documented[1].split(), *map(str, arguments[1:])]
    command = [sys.executable, "-m", f"distributed.cli.dask_{arguments[0]}", *options]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def test_cluster_survives_worker_loss(tmp_path):
    batch = Batch(tmp_path, ["a.mp4", "b.mp4"])
    address_file = tmp_path / "scheduler.json"
    worker = ["worker", "--scheduler-file", address_file, "--nthreads", 1, "--no-nanny", "--local-directory", tmp_path]
    with (
        start_dask("scheduler", "--port", 0, "--scheduler-file", address_file) as scheduler,
        start_dask(*worker) as killed_worker,
    ):
        address = json.loads(wait_until(lambda: address_file.exists() and address_file.read_text()))["address"]
        job = batch.start("--scheduler", address)
        orphan = batch.suspend_child(killed_worker)
        for process in (scheduler, killed_worker):
            sockets = psutil.Process(process.pid).net_connections()
            assert {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN} == {
                "127.0.0.1"
            }
        with start_dask(*worker) as surviving_worker:
            wait_until(lambda: list(batch.output_directory.glob("*.mp4")))  # Both workers have now received a file.
            killed_worker.kill()
            orphan.resume()
            assert wait_for_summary(job)[:2] == (0, ["done", "done"])
            assert batch.count_output_frames() == {"a.mp4": FRAME_COUNT, "b.mp4": FRAME_COUNT}
            assert has_exited(orphan)

            # SIGINT does not reach the workers, so the batch must stop their children.
            make_video(batch.input_directory / "c.mp4", count=FRAME_COUNT)
            job = batch.start("--scheduler", address)
            child = batch.suspend_child(surviving_worker)
            job.send_signal(signal.SIGINT)
            assert wait_for_summary(job)[:2] == (130, ["skipped", "skipped", "stopped"])
            child.resume()
            wait_until(lambda: has_exited(child))
            assert batch.count_output_frames() == {"a.mp4": FRAME_COUNT, "b.mp4": FRAME_COUNT}
