"""Task execution on local threads or on a Dask cluster. A pool thread only waits for its task's child process."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nndvs.errors import NndvsError, require_extra
from nndvs.jobs.batch.task import Task, run_task

_CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class Pool:
    """`submit` takes a task, and the maximum number of tasks that the batch runs concurrently."""

    submit: Callable[[Task, int], Future[dict[str, Any]]]
    has_workers: bool = True


@contextmanager
def open_local_pool(job_count: int) -> Iterator[Pool]:
    """Yield a pool that runs up to `job_count` tasks concurrently on this machine."""
    with ThreadPoolExecutor(job_count, "nndvs-batch") as executor:
        yield Pool(lambda task, max_concurrency: executor.submit(run_task, task, max_concurrency))


@contextmanager
def open_dask_pool(address: str) -> Iterator[Pool]:
    """Yield a pool on the Dask scheduler at `address`. Raises NndvsError if it is unreachable."""
    with require_extra("dask"):
        from distributed import Client
    # The client logs a traceback when it loses the scheduler. Each file's result already reports that.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NndvsError(
            f"Cannot reach a Dask scheduler at '{address}'. Start one, and pass its address as tcp://HOST:8786."
        ) from error
    with client:
        executor = client.get_executor(pure=False)
        yield Pool(
            lambda task, max_concurrency: executor.submit(_run_on_worker, task, max_concurrency),
            bool(client.nthreads()),
        )


def _run_on_worker(task: Task, max_concurrency: int) -> dict[str, Any]:
    from distributed import get_client, get_worker
    from distributed.comm import get_address_host

    host = get_address_host(get_worker().address)
    host_thread_count = sum(
        count for address, count in get_client().nthreads().items() if get_address_host(address) == host
    )
    return run_task(task, max(1, min(host_thread_count, max_concurrency)))
