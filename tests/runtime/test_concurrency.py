"""One Stabilizer and several threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nndvs import NndvsError, Stabilizer
from nndvs.runtime.loading import load_graphs


def test_rejects_concurrent_calls_and_allows_sequential_calls():
    graphs = load_graphs(None, "buffered")
    frames = [np.full((36, 64, 3), level, np.uint8) for level in range(2)]
    errors = []

    def run_graph(graph, inputs):
        """Runs inside `process` and `flush`, so the other thread's calls always overlap them."""
        calls = [(stabilizer.process, frames[0]), (stabilizer.flush,), (stabilizer.reset,)]
        errors.extend(other_thread.submit(*call).exception() for call in calls)
        return graph(inputs)

    wrapped = {name: partial(run_graph, getattr(graphs, name)) for name in ("estimator", "smoother")}
    stabilizer = Stabilizer(replace(graphs, **wrapped))
    with ThreadPoolExecutor(1) as other_thread, ThreadPoolExecutor(1) as worker:
        stabilizer.process(frames[0])
        with pytest.raises(NndvsError):
            stabilizer.process(None)
        worker.submit(stabilizer.process, frames[1]).result()
        assert np.array_equal(stabilizer.flush(), frames)
    assert len(errors) > 6
    assert all(isinstance(error, NndvsError) and "Another thread" in str(error) for error in errors)
