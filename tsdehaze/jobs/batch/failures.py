"""Confining an exception to the input that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tsdehaze.core.errors import ReadError, TsdehazeError
from tsdehaze.core.redaction import get_redacting_logger
from tsdehaze.core.runner import Progress, Runner

log = get_redacting_logger(__name__)


class Failure(NamedTuple):
    """`is_resumable`: the cause may be transient, so the input's unfinished work is kept."""

    message: str
    is_resumable: bool = False

    @classmethod
    def from_exception(cls, path: str, error: Exception) -> "Failure":
        if isinstance(error, TsdehazeError):
            return cls(str(error), isinstance(error, ReadError))
        log.debug("Traceback for %s:", path, exc_info=error)
        return cls(f"{path} failed with {type(error).__name__}: {error}; rerun with -v for the traceback.")


class _CallbackError(BaseException):
    """Carries an exception of the progress callback past the per-file `except Exception` handlers."""


@contextmanager
def propagate_callback_errors(runner: Runner) -> Iterator[Runner]:
    """Yield a runner whose progress callback can still cancel the entire batch by raising."""

    def report_progress(progress: Progress) -> None:
        try:
            runner.progress_callback(progress)
        except Exception as error:
            raise _CallbackError(error) from None

    try:
        yield replace(runner, progress_callback=report_progress)
    except _CallbackError as wrapper:
        raise wrapper.args[0] from None
