"""Limiting torch to the calling thread without changing process-wide state."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# Symbol lookup in torch's extension module also searches its dependencies, except on Windows.
_LIBRARY: Any = None
with suppress(OSError):
    _LIBRARY = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__)


@contextmanager
def limit_to_calling_thread() -> Iterator[None]:
    """Set the thread-local thread counts of OpenMP and MKL to 1, if torch uses them.

    `torch.set_num_threads` is unsuitable even if undone: threads that first use torch meanwhile keep the value.
    """
    previous_count = torch.get_num_threads()  # also runs torch's lazy initialisation of this thread
    with ExitStack() as stack:
        if hasattr(_LIBRARY, "omp_set_num_threads"):
            _LIBRARY.omp_set_num_threads(1)
            stack.callback(_LIBRARY.omp_set_num_threads, previous_count)
        if hasattr(_LIBRARY, "MKL_Set_Num_Threads_Local"):  # returns the previous value
            stack.callback(_LIBRARY.MKL_Set_Num_Threads_Local, _LIBRARY.MKL_Set_Num_Threads_Local(1))
        yield
