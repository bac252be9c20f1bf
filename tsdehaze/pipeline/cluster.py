"""Running a job's tasks on threads, or on a Dask cluster that shares the file system."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import cv2

from tsdehaze.core.allocator import retain_freed_memory
from tsdehaze.core.errors import OptionError, TsdehazeError
from tsdehaze.core.extras import describe_install
from tsdehaze.core.runner import ProgressCallback, Runner, create_thread_runner, get_cpu_count, set_cpu_limit
from tsdehaze.core.version import VERSION
from tsdehaze.nets.devices import is_gpu_usable
from tsdehaze.raster.io.dataset_pool import limit_gdal_cache, open_gdal_session
from tsdehaze.settings.job import Settings

if TYPE_CHECKING:
    from distributed import Client, SpecCluster

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_SECONDS = 30
_WORKER_TIMEOUT_SECONDS = 600

log = logging.getLogger(__name__)


class ClusterError(TsdehazeError):
    """A cluster cannot be reached, or cannot finish a task."""


@contextmanager
def open_runner(settings: Settings, progress_callback: ProgressCallback) -> Iterator[Runner]:
    with open_gdal_session(), ExitStack() as stack:
        if settings.dry_run or not (settings.workers or settings.scheduler):
            yield stack.enter_context(create_thread_runner(settings.threads, progress_callback))
            return
        client = stack.enter_context(_open_client(settings))
        executor = _DaskExecutor(client)
        yield Runner(
            executor, executor.count_threads(), progress_callback, count_workers=executor.count_threads
        )


@contextmanager
def _open_client(settings: Settings) -> Iterator["Client"]:
    try:
        import distributed
    except ImportError:
        raise OptionError(f"--workers and --scheduler need Dask; {describe_install('dask')}.") from None
    with ExitStack() as stack:
        address = settings.scheduler or stack.enter_context(_start_local_cluster(settings))
        try:
            client = stack.enter_context(
                distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
            if not client.nthreads():
                log.info("Waiting for a worker to join %s", address)
            # An adaptive cluster starts workers only when it has a task.
            client.submit(int, pure=False).result(timeout=_WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError, RuntimeError) as error:
            raise ClusterError(
                f"The scheduler at {address} cannot be used ({error}); "
                "check its address, its TLS settings and that it has workers."
            ) from error
        try:
            yield client
        except distributed.KilledWorker as error:
            raise ClusterError(
                "Several workers died running one task; allow 1 GiB of memory per worker thread, and rerun."
            ) from error


def _start_local_cluster(settings: Settings) -> "SpecCluster":
    from distributed import Nanny, Scheduler, SpecCluster

    worker_count = settings.workers or 1
    gpus = _list_gpus() if settings.device != "cpu" else []
    common_options = {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0", "dashboard": False}
    options = {
        **common_options,
        "nthreads": settings.threads or max(get_cpu_count() // worker_count, 1),
        "memory_limit": 0,
    }
    workers = {
        index: {
            "cls": Nanny,
            "options": options
            | {
                "silence_logs": logging.CRITICAL,
                "env": {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {},
            },
        }
        for index in range(worker_count)
    }
    return SpecCluster(
        workers, {"cls": Scheduler, "options": common_options | {"port": 0}}, silence_logs=logging.CRITICAL
    )


def _list_gpus() -> list[str]:
    if not is_gpu_usable():
        return []
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]


class _DaskExecutor(Executor):
    """Serialises a stage's function, which may be large, once instead of with every task."""

    def __init__(self, client: "Client") -> None:
        self._open_client = client
        self._executor = client.get_executor(pure=False)
        self._submitted_function: tuple[object, object] = (None, None)
        self._thread_count, self._next_count_time = 1, 0.0

    def count_threads(self) -> int:
        """Return the number of worker threads, refreshed once a second. Twice as many tasks are kept queued."""
        if time.monotonic() >= self._next_count_time:
            self._thread_count = max(sum(self._open_client.nthreads().values()), 1)
            self._next_count_time = time.monotonic() + 1
        return self._thread_count

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._submitted_function[0] is not function:
            # Not `scatter`: the scheduler can recompute this future if the worker that holds it dies.
            self._submitted_function = (
                function,
                self._open_client.submit(_OpaquePayload(function).unwrap, pure=False),
            )
        return self._executor.submit(
            _run_on_worker, self._submitted_function[1], _OpaquePayload(args), VERSION
        )


class _OpaquePayload:
    """Hides its content from Dask, which would convert a named tuple to a plain tuple."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def unwrap(self) -> Any:
        return self._content


def _run_on_worker(function: Callable[..., Any], arguments: _OpaquePayload, version: str) -> Any:
    from distributed import get_worker

    if version != VERSION:
        raise ClusterError(
            f"A worker has tsdehaze {VERSION} and the client has {version}; install one version on all."
        )
    set_cpu_limit(get_worker().state.nthreads)
    limit_gdal_cache()
    cv2.setNumThreads(1)
    retain_freed_memory()  # Dask sets a trim threshold whose page faults take half of a worker's time
    return function(*arguments.unwrap())
