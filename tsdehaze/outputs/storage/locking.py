"""Waiting for the lock of a store: logged, interruptible, and bounded unless the holder is active."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tsdehaze.core.errors import OutputError

LOCK_TIMEOUT_SECONDS = 60
ATTEMPT_SECONDS = 1  # KeyboardInterrupt is delivered between attempts

log = logging.getLogger(__name__)


def iter_lock_attempts(store_path: Path, heartbeat_path: Path) -> Iterator[None]:
    """Yield once per attempt to lock `store_path`; the caller leaves the loop when one succeeds.

    The timeout restarts whenever the mtime of `heartbeat_path` changes, so jobs can queue for any time.
    """
    yield
    log.warning("Waiting for %s, which is locked by another process or thread.", store_path)
    heartbeat, deadline = _read_mtime(heartbeat_path), time.monotonic() + LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.01)  # SQLite can return SQLITE_BUSY without waiting
        yield
        if (mtime := _read_mtime(heartbeat_path)) != heartbeat:
            heartbeat, deadline = mtime, time.monotonic() + LOCK_TIMEOUT_SECONDS
    raise OutputError(
        f"Timed out after {LOCK_TIMEOUT_SECONDS} s waiting for the lock on {store_path}; "
        "close the program that has it open, or resume the suspended job, and rerun."
    )


@contextmanager
def send_heartbeats(heartbeat_path: Path) -> Iterator[None]:
    """Update the mtime of `heartbeat_path` periodically, and delete the file on exit."""
    stopped = threading.Event()

    def update_mtime() -> None:
        while not stopped.wait(ATTEMPT_SECONDS):
            with suppress(OSError):  # waiting jobs time out, but this job is unaffected
                heartbeat_path.touch()

    thread = threading.Thread(target=update_mtime, name="tsdehaze-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        with suppress(OSError):
            heartbeat_path.unlink()


def _read_mtime(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
