import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.processes import wait_until
from tsdehaze.nets.backends.dynamic_batcher import DynamicBatcher


def test_queued_requests_are_batched_and_results_are_routed():
    batch_sizes, release = [], threading.Event()

    def network(batch):
        batch_sizes.append(len(batch))
        release.wait(60)
        return 2 * batch

    batcher = DynamicBatcher(network)
    batches = [
        np.full((batch_size, 3, 16 if batch_size == 5 else 8, 8), batch_size) for batch_size in range(1, 6)
    ]
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(batcher, batches[0])]
        wait_until(lambda: batch_sizes)
        futures += [pool.submit(batcher, batch) for batch in batches[1:]]
        wait_until(lambda: len(batcher._queue) == 4)
        release.set()
    assert sorted(batch_sizes) == [1, 5, 2 + 3 + 4]
    assert all(
        np.array_equal(future.result(), 2 * batch) for future, batch in zip(futures, batches, strict=True)
    )


def test_exception_propagates_and_next_call_succeeds():
    batcher = DynamicBatcher(lambda batch: batch / int(batch.max()) if batch.any() else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        batcher(np.zeros((1, 1, 8, 8)))
    assert batcher(np.full((1, 1, 8, 8), 4)).max() == 1
