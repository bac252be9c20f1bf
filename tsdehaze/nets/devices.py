"""Device selection. Imports torch only if a GPU may be usable."""

import ctypes
import logging
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tsdehaze.core.errors import ModelError, OptionError
from tsdehaze.core.extras import describe_install

DEVICES = ("auto", "cpu", "cuda")

log = logging.getLogger(__name__)


def has_torch() -> bool:
    return find_spec("torch") is not None


def get_torch_gpu_platform() -> str | None:
    """Return `cuda` or `hip` from torch/version.py; the wheel's version string may name neither."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version_source = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    match = re.search(r"^(cuda|hip)\b.*= ['\"]", version_source, re.MULTILINE)
    return match[1] if match else None


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def is_gpu_usable() -> bool:
    # pip's torch has CUDA on any Linux machine, and takes seconds and 600 MiB to import.
    platform = get_torch_gpu_platform()
    if platform is None or (platform == "cuda" and not _has_nvidia_driver()):
        return False
    import torch

    return torch.cuda.is_available()


def resolve_device(device: str) -> str:
    if device not in DEVICES:
        raise OptionError(f"Unknown device {device!r}; choose one of {', '.join(DEVICES)}.")
    if device != "cpu" and is_gpu_usable():
        return "cuda"
    if device == "cuda":
        raise ModelError(f"CUDA cannot be used because {_explain_unusable_gpu()}, or use --device cpu.")
    if device == "auto" and _has_nvidia_driver() and not get_torch_gpu_platform():
        _warn_of_unused_gpu()
    return "cpu"


def _explain_unusable_gpu() -> str:
    if not has_torch():
        return f"torch is not installed; {describe_install('gpu')}"
    if get_torch_gpu_platform():
        return "torch finds no GPU; check the driver"
    return "the installed torch has no CUDA support; install a CUDA build"


@cache
def _warn_of_unused_gpu() -> None:
    log.warning("This job would be faster on the NVIDIA GPU, but %s.", _explain_unusable_gpu())
