"""Batch scheduling, progress and result collection."""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from rich.progress import Progress, TaskID

from nndvs.errors import ArgumentError, NndvsError, OutputError, describe_os_error
from nndvs.files import atomic_write, translate_write_errors
from nndvs.jobs.batch.directories import create_directory
from nndvs.jobs.batch.outputs import Output, lock_directory
from nndvs.jobs.batch.pools import Pool, open_dask_pool, open_local_pool
from nndvs.jobs.batch.records import STATE_DIRECTORY, Record, describe_settings
from nndvs.jobs.batch.summary import FileResult, Status, Summary
from nndvs.jobs.batch.task import Task
from nndvs.jobs.batch.tree import get_file_id, get_output_name, list_input_paths, scan_directory
from nndvs.jobs.settings import Settings, check_settings
from nndvs.progress import create_progress_bar
from nndvs.threads import get_core_count

SUMMARY_PATH = Path(STATE_DIRECTORY, "summary.json")
# A job uses up to 1.5 GB at 4K.
_MAX_DEFAULT_JOBS = 4
_REFRESH_INTERVAL_S = 0.5


def run_batch(
    input_directory: Path,
    output_directory: Path,
    settings: Settings,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    save_mesh: Path | None = None,
    load_mesh: Path | None = None,
) -> Summary:
    """Stabilize every video under `input_directory` into `output_directory`.

    `jobs` limits the concurrent files, `scheduler` is a Dask scheduler's address, and `force` reprocesses every file.
    `save_mesh` and `load_mesh` are directories with a mesh file for each video, in the same tree.
    Per-file errors and Ctrl-C are reported in the summary, and not raised.
    """
    tree = scan_directory(input_directory, output_directory)
    # Only the workers of a cluster need a GPU, or the backend.
    local_settings = settings if scheduler is None else replace(settings, device="cpu", backend=None)
    check_settings(local_settings, saves_mesh=save_mesh is not None, loads_mesh=load_mesh is not None)
    _check_mesh_directories(save_mesh, load_mesh)
    if save_mesh:
        with translate_write_errors(save_mesh):  # Otherwise each file would fail only after it was processed.
            create_directory(save_mesh, [input_directory])
    stored_settings = describe_settings(settings)
    names = {video: get_output_name(video, settings.codec) for video in tree.videos}
    files = [
        (
            FileResult(video.as_posix(), name.as_posix()),
            Output(
                list_input_paths(input_directory, video),
                output_directory,
                name,
                stored_settings,
                force,
                save_mesh,
                load_mesh,
            ),
        )
        for video, name in names.items()
    ]
    unreadable = [FileResult(path.as_posix(), None, "failed", message=text) for path, text in tree.unreadable.items()]
    summary = Summary([result for result, _ in files] + unreadable, [path.as_posix() for path in tree.ignored])
    job_count = jobs or (len(names) if scheduler is not None else min(get_core_count(), _MAX_DEFAULT_JOBS))
    # The lock's context exits first. That stops the child processes, which the pool then waits for.
    with (
        open_local_pool(job_count) if scheduler is None else open_dask_pool(scheduler) as pool,
        lock_directory(output_directory, input_directory) as work_directory,
    ):
        try:
            with create_progress_bar(transient=True) as bar:
                _BatchRunner(pool, work_directory, settings, bar).process_files(
                    _select_pending_files(files, bar), job_count
                )
        except KeyboardInterrupt:
            summary.interrupted = True
        # If the disk is full, the caller must still be able to print the summary.
        with suppress(OSError, NndvsError):
            (output_directory / SUMMARY_PATH).unlink(missing_ok=True)
            listed_paths = [*tree.videos, *tree.unreadable, *(path.parent for path in tree.ignored)]
            inputs = {path for name in listed_paths for path in list_input_paths(input_directory, name)}
            with atomic_write(output_directory / SUMMARY_PATH, filter(get_file_id, inputs)) as temporary_path:
                temporary_path.write_text(summary.to_json())
    return summary


def _check_mesh_directories(save_mesh: Path | None, load_mesh: Path | None) -> None:
    for directory in filter(None, [load_mesh, save_mesh if save_mesh and save_mesh.exists() else None]):
        if not directory.is_dir():
            raise ArgumentError(
                f"{directory} is not a directory. A batch has a directory of mesh files, one per video."
            )
    if save_mesh and load_mesh and get_file_id(save_mesh) == get_file_id(load_mesh):
        raise ArgumentError(f"{save_mesh} is also the directory of --load-mesh. Choose another for --save-mesh.")


def _select_pending_files(files: list[tuple[FileResult, Output]], bar: Progress) -> list[tuple[FileResult, Output]]:
    """Return the files to process, largest first to balance the load. Set the status of all others."""
    inputs = {get_file_id(output.source) for _, output in files} - {None}
    # A video whose output keeps its name has priority for that name.
    owners = {result.output: result.input for result, _ in files} | {result.input: result.input for result, _ in files}
    sizes = {}
    for result, output in bar.track(files, description="Checking"):
        with _record_failure(result):
            if not output.source.is_file():
                raise NndvsError(f"{output.source} is not a file. Check its symlink target.")
            if owners[result.output] != result.input:
                raise OutputError(
                    f"{output.path} is also the output of {owners[result.output]}. Rename one of the two."
                )
            if get_file_id(output.path) in inputs:
                raise OutputError(f"{output.path} is also an input. Choose another output directory.")
            if record := output.check_existing():
                _update_result(result, record, "skipped")
            else:
                sizes[result.input] = output.source.stat().st_size
    return sorted((file for file in files if file[0].input in sizes), key=lambda file: -sizes[file[0].input])


class _BatchRunner:
    def __init__(self, pool: Pool, work_directory: Path, settings: Settings, bar: Progress) -> None:
        self._pool = pool
        self._work_directory = work_directory
        self._bar = bar
        self._settings = {
            name: value.absolute() if isinstance(value, Path) else value for name, value in asdict(settings).items()
        }
        self._running: dict[Future[dict[str, Any]], tuple[Task, FileResult, Output]] = {}
        self._completed: SimpleQueue[Future[dict[str, Any]]] = SimpleQueue()
        self._progress_task_ids: dict[int, TaskID] = {}

    def process_files(self, files: list[tuple[FileResult, Output]], job_count: int) -> None:
        if files and not self._pool.has_workers:
            self._log_message("The cluster has no worker. Waiting for one to join.")
        pending = deque(enumerate(files))
        completed_count = 0
        overall_task_id = self._bar.add_task("Files", total=len(files))
        while pending or self._running:
            if pending and len(self._running) < job_count:
                index, (result, output) = pending.popleft()
                self._submit(index, result, output, min(job_count, len(pending) + len(self._running) + 1))
                continue
            try:
                result = self._collect_result(self._completed.get(timeout=_REFRESH_INTERVAL_S))
            except Empty:
                pass
            else:
                self._bar.update(overall_task_id, completed=(completed_count := completed_count + 1))
                self._log_message(f"[{completed_count}/{len(files)}] {result.status}: {result.input!r}")
            if not self._bar.disable:
                self._update_frame_progress()

    def _submit(self, index: int, result: FileResult, output: Output, max_concurrency: int) -> None:
        input_paths = [path.absolute() for path in output.input_paths]
        task = Task(
            index,
            input_paths,
            output.path.absolute(),
            self._work_directory,
            self._settings,
            saves_mesh=output.save_mesh_directory is not None,
            load_mesh=output.loaded_mesh_path and output.loaded_mesh_path.absolute(),
        )
        try:
            future = self._pool.submit(task, max_concurrency)
        except Exception as error:  # Dask's exceptions have no common base class.
            (future := Future()).set_exception(error)
        self._running[future] = task, result, output
        future.add_done_callback(self._completed.put)

    def _collect_result(self, future: Future[dict[str, Any]]) -> FileResult:
        task, result, output = self._running.pop(future)
        with _record_failure(result):
            task.progress_path.unlink(missing_ok=True)
            if future.cancelled() or future.exception():
                cause = "the scheduler is gone" if future.cancelled() else repr(future.exception())
                raise NndvsError(f"{output.source} did not run: {cause}. Check the workers, and run the batch again.")
            reply = future.result()
            if "error" in reply:
                raise NndvsError(reply["error"])
            _update_result(result, output.commit(reply), "done")
            result.seconds = round(reply["seconds"], 2)
        if task.index in self._progress_task_ids:
            self._bar.remove_task(self._progress_task_ids.pop(task.index))
        return result

    def _update_frame_progress(self) -> None:
        progress_paths = set(self._work_directory.glob("*.progress"))
        for task, result, _ in self._running.values():
            if task.progress_path in progress_paths:
                with suppress(OSError, ValueError):  # The file may be partially written.
                    step, count, total = json.loads(task.progress_path.read_text())
                    if task.index not in self._progress_task_ids:
                        self._progress_task_ids[task.index] = self._bar.add_task("", total=None)
                    description = f"{step} {result.input!r}"
                    self._bar.update(
                        self._progress_task_ids[task.index], description=description, completed=count, total=total
                    )

    def _log_message(self, line: str) -> None:
        self._bar.console.print(line, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _update_result(result: FileResult, record: Record, status: Status) -> None:
    result.status = "damaged" if record.missing else status
    result.frames = record.frames
    result.notes = record.notes
    result.message = record.missing


@contextmanager
def _record_failure(result: FileResult) -> Iterator[None]:
    """Record an error as the failure of this file only."""
    try:
        yield
    except NndvsError as error:
        result.status = "failed"
        result.message = str(error)
    except OSError as error:
        result.status = "failed"
        result.message = describe_os_error(error)
