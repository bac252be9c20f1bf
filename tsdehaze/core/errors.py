"""User-facing errors. Each message names the file, the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

from tsdehaze.core.redaction import redact_secrets


class TsdehazeError(Exception):
    """Base class of all errors that tsdehaze raises deliberately. Messages have URL secrets redacted."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_secrets(str(message)))


class OptionError(TsdehazeError):
    """An option is invalid, regardless of the input."""


class InputError(TsdehazeError):
    """An input cannot be read or cannot be used."""


class ReadError(InputError):
    """Reading an input failed, possibly for a transient reason."""


class OutputError(TsdehazeError):
    """An output cannot be written, or writing it would overwrite other data."""


class ModelError(TsdehazeError):
    """A network cannot be loaded or run."""


@contextmanager
def add_input_name(name: str) -> Iterator[None]:
    """Replace "The input" with `name` in an InputError from code that has a profile but no path."""
    try:
        yield
    except InputError as error:
        error.args = (redact_secrets(str(error).replace("The input", name, 1)),)
        raise
