"""Helpers that run tsdehaze in a subprocess."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

PROGRAM = (sys.executable, "-m", "tsdehaze")


def run_tsdehaze(*arguments, **options):
    return subprocess.run(
        [*PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


@contextmanager
def start_process(*command, **options):
    """Yield a process, and kill it and its children on exit."""
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout} s"
        time.sleep(0.003)
    return result
