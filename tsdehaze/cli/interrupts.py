"""Ctrl-C handling for a process whose threads may be blocked in GDAL."""

import os
import signal
import socket
import threading
import time

EXIT_STATUS = 128 + signal.SIGINT
_SHUTDOWN_TIMEOUT_SECONDS = 3


def start_interrupt_watchdog() -> None:
    """Exit if the process is still running shortly after SIGINT. Work directories tolerate an abrupt exit.

    Python raises KeyboardInterrupt only between bytecodes, so it cannot interrupt a stalled network read.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())

    def wait_for_interrupt() -> None:
        while signal.SIGINT not in receiver.recv(64):
            pass
        time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(EXIT_STATUS)

    threading.Thread(target=wait_for_interrupt, daemon=True).start()
