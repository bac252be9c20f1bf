"""Dynamic batching of the inference requests of many threads, for GPU throughput on small files."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

_MAX_BATCH_VALUES = 2**24  # 400 windows of a field network, or 20 of a pixel network

type _Request = tuple[np.ndarray, Future[np.ndarray]]


class DynamicBatcher:
    """The thread that acquires `_inference_lock` runs the queued requests as one batch, without delay."""

    def __init__(self, network: Callable[[np.ndarray], np.ndarray]) -> None:
        self._network = network
        self._queue: list[_Request] = []
        self._queue_lock, self._inference_lock = threading.Lock(), threading.Lock()

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        future: Future[np.ndarray] = Future()
        with self._queue_lock:
            self._queue.append((batch, future))
        while not future.done():
            with self._inference_lock:
                if not future.done():
                    self._run_requests(self._dequeue_requests())
        return future.result()

    def _dequeue_requests(self) -> list[_Request]:
        """Dequeue the oldest request, and others of its window shape up to `_MAX_BATCH_VALUES`."""
        with self._queue_lock:
            (first, *others), self._queue = self._queue, []
            requests, value_count = [first], first[0].size
            for batch, future in others:
                if batch.shape[1:] == first[0].shape[1:] and value_count + batch.size <= _MAX_BATCH_VALUES:
                    requests.append((batch, future))
                    value_count += batch.size
                else:
                    self._queue.append((batch, future))
        return requests

    def _run_requests(self, requests: list[_Request]) -> None:
        batches, futures = zip(*requests, strict=True)
        try:
            results = np.split(
                self._network(np.concatenate(batches)),
                np.cumsum([len(batch) for batch in batches[:-1]], dtype=int),
            )
        except BaseException as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, result in zip(futures, results, strict=True):
                future.set_result(result)
