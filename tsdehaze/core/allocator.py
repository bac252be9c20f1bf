"""Tuning of the C allocator, for processes that tsdehaze owns."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


@cache
def retain_freed_memory() -> None:
    """Keep glibc from returning each task's buffers to the kernel, as the next task would page-fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the largest that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
        mallopt(_M_TOP_PAD, 64 * 2**20)  # a thread's arena is unmapped when empty, unless this covers it
