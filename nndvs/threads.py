"""Thread counts, and bounded queues that overlap decoding, inference, warping and encoding."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

# Above this pixel count, queues and encoders hold few frames: one more costs x265 over 100 MB at 10-bit 4K.
LARGE_FRAME_PX = 2560 * 1600
_MAX_THREADS = 16
# Every codec thread buffers frames, so large frames get fewer threads: four at 4K.
_MAX_PIXELS_IN_FLIGHT = 4 * 4096 * 2160
_BATCH_PX = 1920 * 1080
_MAX_BATCH_SIZE = 8
# A thread that spins while its peer waits for a core wastes whole time slices, on each of thousands of small ops.
_IDLE_THREAD_SETTINGS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # PyTorch and MKL
    "OPENBLAS_NUM_THREADS": "1",  # NumPy and SciPy, whose matrices here are tiny
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_MAIN": "0",
    "OPENCV_THREAD_POOL_ACTIVE_WAIT_WORKER": "0",
}
_core_limit: int | None = None


def disable_busy_waiting() -> None:
    """Make the numeric libraries' idle threads sleep, by default. They read these settings when imported."""
    for name, value in _IDLE_THREAD_SETTINGS.items():
        os.environ.setdefault(name, value)


def get_core_count() -> int:
    """Return the number of cores that this process should use."""
    return _core_limit or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def limit_core_count(count: int) -> None:
    """Make `get_core_count` return `count`, because other jobs use the remaining cores."""
    global _core_limit
    _core_limit = count


def get_codec_thread_count(pixel_count: int) -> int:
    """Return the thread count of a decoder or encoder, for frames of `pixel_count` pixels."""
    core_count = get_core_count()
    # An extra thread runs while the others wait. With one core, decoding and the transform use that time.
    thread_count = core_count + 1 if core_count > 1 else 1
    return min(thread_count, _MAX_THREADS, max(2, _MAX_PIXELS_IN_FLIGHT // max(pixel_count, 1)))


def get_queue_depth(pixel_count: int) -> int:
    """Return how many batches of frames of `pixel_count` pixels may be queued between a codec and the transform."""
    return 1 if pixel_count > LARGE_FRAME_PX else 2


def get_graph_queue_depth(pixel_count: int) -> int:
    """Return how many batches may be queued for inference while others are warped. Large ones cost too much memory."""
    return 0 if pixel_count > LARGE_FRAME_PX else 2


def get_batch_size(pixel_count: int) -> int:
    """Return how many frames one thread passes to another at once. Each switch evicts a stage's data from the cache."""
    return min(max(_BATCH_PX // pixel_count, 1), _MAX_BATCH_SIZE)


@contextmanager
def prefetch_items[Item](items: Iterator[Item], depth: int, batch_size: int = 1) -> Iterator[Iterator[Item]]:
    """Yield an iterator over `items` that another thread reads `depth` batches ahead. Errors propagate."""

    def read_batch() -> list[Item]:
        return list(islice(items, batch_size))

    def iterate_results(executor: ThreadPoolExecutor) -> Iterator[Item]:
        pending = deque(executor.submit(read_batch) for _ in range(depth))
        while batch := pending.popleft().result():
            pending.append(executor.submit(read_batch))
            yield from batch

    with _start_executor("nndvs-prefetch") as executor:
        yield iterate_results(executor)


@contextmanager
def map_in_background[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    get_depth: Callable[[Item], int],
    get_item_batch_size: Callable[[Item], int] = lambda _: 1,
) -> Iterator[Iterator[Result]]:
    """Yield `map(function, items)`, computed on another thread while this one reads `get_depth(item)` batches ahead."""

    def map_batch(batch: list[Item]) -> list[Result]:
        return [function(item) for item in batch]

    def iterate_results(executor: ThreadPoolExecutor) -> Iterator[Result]:
        pending: deque[Future[list[Result]]] = deque()
        iterator = iter(items)
        for item in iterator:
            pending.append(executor.submit(map_batch, [item, *islice(iterator, get_item_batch_size(item) - 1)]))
            if len(pending) > get_depth(item):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    with _start_executor("nndvs-work") as executor:
        yield iterate_results(executor)


@contextmanager
def _start_executor(thread_name: str) -> Iterator[ThreadPoolExecutor]:
    executor = ThreadPoolExecutor(1, thread_name)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
