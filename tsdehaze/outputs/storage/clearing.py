"""Deleting what tsdehaze wrote to a mergeable store."""

import sqlite3
from contextlib import closing
from pathlib import Path

from tsdehaze.core.files import translate_os_errors
from tsdehaze.outputs.storage.database import (
    SIDECAR_SUFFIXES,
    DatabaseScheme,
    execute_with_retry,
    open_database,
    read_manifest,
)
from tsdehaze.outputs.storage.directory import OutputDirectory

_LIST_TABLES = "SELECT name FROM sqlite_master WHERE type IN ('table', 'output_transform')"


def has_foreign_tables(path: Path) -> bool:
    """Return whether `path` is a database to which another program has added tables."""
    if not path.is_file():
        return False
    with open_database(path) as database, closing(sqlite3.connect(":memory:")) as template:
        if (manifest := read_manifest(database, path)) and isinstance(manifest.scheme, DatabaseScheme):
            template.executescript(manifest.scheme.schema)
        return not set(execute_with_retry(database, _LIST_TABLES)) <= set(template.execute(_LIST_TABLES))


def clear_store(path: Path) -> None:
    if path.is_dir():
        OutputDirectory(path).clear()
        return
    with translate_os_errors(path):
        for suffix in ("", *SIDECAR_SUFFIXES):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
