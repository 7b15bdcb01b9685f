"""The child process for one file. It reads a request on stdin, writes a temporary output, and replies on stdout."""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nndvs.errors import NndvsError, VideoError, describe_os_error
from nndvs.jobs.batch.directories import create_directory
from nndvs.jobs.batch.task import Task, decode_message, encode_message, get_lease_path

_POLL_INTERVAL_S = 0.1
_PROGRESS_INTERVAL_S = 1


def main() -> None:
    """Process the request on stdin, and print the reply as the last line of stdout."""
    request = decode_message(sys.stdin.buffer.read())
    task = Task(**request["task"])
    attempt_directory = request["attempt_directory"]
    threading.Thread(target=_exit_when_orphaned, args=(task, attempt_directory, os.getppid()), daemon=True).start()
    temporary_path = attempt_directory / task.output.name
    try:
        reply = _stabilize(task, temporary_path, request["jobs_on_machine"])
    except NndvsError as error:
        reply = {"error": str(error).replace(str(temporary_path), str(task.output))}
    except OSError as error:
        reply = {"error": describe_os_error(error)}
    print(f"\n{encode_message(reply)}")


def _stabilize(task: Task, temporary_path: Path, jobs_on_machine: int) -> dict[str, Any]:
    # Import the engines only now, so that the watchdog thread starts without delay.
    from nndvs.jobs.batch.records import FileFingerprint
    from nndvs.jobs.pipeline import limit_opencv_threads, run_job
    from nndvs.jobs.settings import Settings
    from nndvs.threads import get_core_count, limit_core_count

    limit_core_count(max(1, get_core_count() // jobs_on_machine))
    settings = Settings(**task.settings)
    limit_opencv_threads(settings)
    start_s = time.monotonic()
    source_fingerprint = FileFingerprint.from_path(task.source)
    create_directory(temporary_path.parent, task.input_paths)
    mesh_path = temporary_path.with_name("mesh.json") if task.saves_mesh else None
    result = run_job(
        task.source,
        temporary_path,
        settings,
        save_mesh=mesh_path,
        load_mesh=task.load_mesh,
        progress=_create_progress_writer(task.progress_path),
    )
    if not source_fingerprint.matches(task.source):
        raise VideoError(f"{task.source} changed while it was read. Run the batch again when it is complete.")
    fingerprints = {"source": asdict(source_fingerprint), "output": asdict(FileFingerprint.from_path(temporary_path))}
    paths = {"temporary_path": temporary_path, "mesh_path": mesh_path}
    return {"seconds": time.monotonic() - start_s, **paths, **fingerprints, **asdict(result)}


def _create_progress_writer(progress_path: Path) -> Callable[[tuple[str, int, int | None]], None]:
    next_report_s = 0.0

    def write_progress(progress: tuple[str, int, int | None]) -> None:
        nonlocal next_report_s
        if time.monotonic() >= next_report_s:
            next_report_s = time.monotonic() + _PROGRESS_INTERVAL_S
            with suppress(OSError):
                progress_path.write_text(json.dumps(progress))

    return write_progress


def _exit_when_orphaned(task: Task, attempt_directory: Path, parent_pid: int) -> None:
    while os.getppid() == parent_pid and get_lease_path(task.work_directory).exists():
        time.sleep(_POLL_INTERVAL_S)
    # Creating the temporary output may have recreated the work directory after the parent removed it.
    shutil.rmtree(
        attempt_directory if get_lease_path(task.work_directory).exists() else task.work_directory, ignore_errors=True
    )
    os._exit(1)


if __name__ == "__main__":
    main()
