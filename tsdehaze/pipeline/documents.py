"""Writing reports, previews and score tables to a file or a stream. Has no heavy imports."""

import sys
from pathlib import Path

from tsdehaze.core.files import translate_os_errors, write_atomically

REPORT_MARK, PREVIEW_MARK = "tsdehaze-report", "tsdehaze-preview"
_STANDARD_OUTPUT_NAMES = ("-", "/dev/stdout")


def is_stream(path: Path) -> bool:
    """Return whether `path` is standard output, a file descriptor, a pipe or a device."""
    if str(path) in _STANDARD_OUTPUT_NAMES or str(path).startswith(
        ("/dev/stderr", "/dev/fd/", "/proc/self/fd/")
    ):
        return True
    return path.is_fifo() or path.is_char_device()


def is_replaceable(path: Path, mark: str) -> bool:
    """Return whether `path` is missing, empty, or a document that contains `mark` in its first 512 bytes."""
    if not path.exists():
        return True
    with translate_os_errors(path), path.open("rb") as file:
        header = file.read(512)
    return not header or mark.encode() in header


def write_document(path: Path, text: str) -> None:
    content = text.encode(errors="backslashreplace")  # a file name need not be valid Unicode
    with translate_os_errors(path):
        if str(path) in _STANDARD_OUTPUT_NAMES:
            print(content.decode(), end="", file=sys.stdout, flush=True)
        elif is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path.resolve(), content)
