"""Launching the child process for one file. Dask's processes import this module, so it imports no engine."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_MAX_ATTEMPTS = 2


@dataclass(frozen=True)
class Task:
    """One file to process. `work_directory` holds the run's temporary files. Paths are absolute."""

    index: int
    input_paths: list[Path]  # The directories that restrict access to the video, then the video.
    output: Path
    work_directory: Path
    settings: dict[str, Any]
    saves_mesh: bool = False
    load_mesh: Path | None = None

    @property
    def source(self) -> Path:
        return self.input_paths[-1]

    @property
    def progress_path(self) -> Path:
        return self.work_directory / f"{self.index}.progress"


def get_lease_path(work_directory: Path) -> Path:
    """Return the lease file. Child processes, on any machine, exit when it no longer exists."""
    return work_directory / "running"


def run_task(task: Task, jobs_on_machine: int) -> dict[str, Any]:
    """Return the child's reply, or an `error`. A decoder crash fails only this file."""
    # -P prevents imports from the current directory. NumPy's matrices here are too small to benefit from threads.
    command = [sys.executable, "-P", "-m", "nndvs.jobs.batch.child"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    for _ in range(_MAX_ATTEMPTS):
        if not get_lease_path(task.work_directory).exists():
            return {
                "error": f"A worker cannot access {task.work_directory}. "
                "Mount both directories at the same paths on every machine."
            }
        attempt_directory = task.work_directory / uuid.uuid4().hex
        request = encode_message(
            {"task": asdict(task), "attempt_directory": attempt_directory, "jobs_on_machine": jobs_on_machine}
        )
        child = subprocess.run(command, input=request.encode(), capture_output=True, env=environment)
        if child.returncode == 0:
            return decode_message(child.stdout.splitlines()[-1])
        shutil.rmtree(attempt_directory, ignore_errors=True)
    if child.returncode < 0:
        cause = f"was terminated by signal {-child.returncode}. It may lack memory: try fewer --jobs."
    else:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"failed: {last_line} Check that the file plays."
    return {"error": f"On each of {_MAX_ATTEMPTS} attempts, the process for {task.source} {cause}"}


def encode_message(message: dict[str, Any]) -> str:
    """Return `message` as one line of JSON. A path becomes an object with the key "path"."""
    return json.dumps(message, default=lambda path: {"path": str(path)})


def decode_message(text: bytes) -> dict[str, Any]:
    """Return the message that `encode_message` encoded as `text`."""
    return dict(json.loads(text, object_hook=lambda fields: Path(fields["path"]) if "path" in fields else fields))
