"""Removal of URL credentials and query strings from everything that tsdehaze prints, logs or stores."""

import logging
import os
import re

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]*[^\s'\":;,.)]")
# GDAL also names a remote file by its basename, which includes the query.
_BARE_QUERY = re.compile(r"\?[^\s'\"?=]+=[^\s'\"]*[^\s'\":;,.)]")


def is_virtual_path(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` is a URL or a path in one of GDAL's virtual file systems."""
    return "://" in os.fspath(name) or os.fspath(name).startswith("/vsi")


def redact_secrets(text: str) -> str:
    return _BARE_QUERY.sub("?***", _URL_QUERY.sub(r"\1***", _USER_INFO.sub("", text)))


def redact_path(name: str | os.PathLike[str]) -> str:
    """Return a local path unchanged, and a URL without its secrets."""
    return redact_secrets(os.fspath(name)) if is_virtual_path(name) else os.fspath(name)


def get_redacting_logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.addFilter(_redact_record)
    return logger


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_secrets(record.getMessage()), ()
    return True
