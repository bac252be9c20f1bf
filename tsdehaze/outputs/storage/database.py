"""Stores that are one SQLite file. Tasks stage tiles in the work directory, and one process inserts them."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import check_absent, commit_output, translate_os_errors
from tsdehaze.core.work_directory import WorkDirectory, compute_fingerprint
from tsdehaze.outputs.storage.locking import ATTEMPT_SECONDS, iter_lock_attempts, send_heartbeats
from tsdehaze.outputs.storage.manifest import FORMAT_VERSION, StoreManifest
from tsdehaze.outputs.storage.stores import (
    EXISTS_REMEDY,
    RenderFunction,
    StagedTiles,
    Store,
    check_levels_unchanged,
    check_mergeable,
)
from tsdehaze.outputs.tiling.grids import Tile, TileReader
from tsdehaze.outputs.tiling.scheme import TilingScheme, iter_scheme_types

_KEY_CONDITION = "zoom_level = ? AND tile_column = ? AND tile_row = ?"
SIDECAR_SUFFIXES = (
    "-journal",
    "-wal",
    "-shm",
    ".aux.xml",
)  # SQLite would replay an old journal onto a new file


class DatabaseScheme(TilingScheme):
    """A tile format that is one SQLite file."""

    application_id: ClassVar[int]
    user_version: ClassVar[int] = 0
    schema: ClassVar[str]  # SQL statements, separated by semicolons
    tile_table: ClassVar[str]  # has the columns zoom_level, tile_column, tile_row and tile_data
    manifest_query: ClassVar[str]

    def write_metadata(self, database: "StoreConnection", manifest: StoreManifest, title: str) -> None:
        """Update the format's metadata tables, and store `manifest` where `manifest_query` reads it."""
        raise NotImplementedError


class StoreConnection(sqlite3.Connection):
    path: Path

    @property
    def heartbeat_path(self) -> Path:
        """Exists while a job holds the write lock."""
        return self.path.with_name(f".{self.path.name}.tsdehaze-heartbeat")


@contextmanager
def open_database(path: Path) -> Iterator[StoreConnection]:
    """Open `path`. An uncommitted transaction is rolled back on exit."""
    try:
        database = sqlite3.connect(
            path, timeout=ATTEMPT_SECONDS, isolation_level=None, factory=StoreConnection
        )
        with closing(database):
            database.path = path
            yield database
    except sqlite3.Error as error:
        raise OutputError(
            f"{path} cannot be used as a database ({error}); check it and the free space."
        ) from error


def execute_with_retry(database: StoreConnection, statement: str, *values: object) -> sqlite3.Cursor:
    """Execute `statement`, retrying on SQLITE_BUSY until the lock timeout."""
    attempts = iter_lock_attempts(database.path, database.heartbeat_path)
    while True:
        next(attempts)
        try:
            return database.execute(statement, values)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise


@contextmanager
def lock_database(path: Path) -> Iterator[StoreConnection]:
    """Begin a write transaction on the file that is at `path` once the lock is acquired."""
    while True:
        with open_database(path) as database:
            with translate_os_errors(path):
                opened_status = path.stat()
                execute_with_retry(database, "BEGIN IMMEDIATE")
                if not os.path.samestat(opened_status, path.stat()):
                    continue  # the previous holder of the lock replaced the file
            with send_heartbeats(database.heartbeat_path):
                yield database
            return


def read_manifest(database: StoreConnection, path: Path) -> StoreManifest | None:
    """Return None if tsdehaze did not write the database."""
    for scheme_type in (type_ for type_ in iter_scheme_types() if issubclass(type_, DatabaseScheme)):
        try:
            if row := execute_with_retry(database, scheme_type.manifest_query).fetchone():
                return StoreManifest.from_json(row[0], path)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:  # which is for a missing table
                raise
    return None


def upsert_rows(database: sqlite3.Connection, table: str, *rows: tuple[object, ...]) -> None:
    database.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def read_tile(path: Path, scheme: DatabaseScheme, tile: Tile) -> bytes | None:
    with open_database(path) as database:
        return select_tile(database, scheme, tile)


def select_tile(database: StoreConnection, scheme: DatabaseScheme, tile: Tile) -> bytes | None:
    query = f"SELECT tile_data FROM {scheme.tile_table} WHERE {_KEY_CONDITION}"
    row = execute_with_retry(database, query, *_parse_key(scheme.get_stems(tile)[0])).fetchone()
    return row[0] if row else None


def iter_tile_paths(database: StoreConnection, scheme: DatabaseScheme) -> Iterator[str]:
    """Yield every tile's key in the form of a `Z/X/Y.extension` path."""
    query = f"SELECT zoom_level, tile_column, tile_row FROM {scheme.tile_table}"
    return (f"{'/'.join(map(str, key))}.{scheme.extension}" for key in execute_with_retry(database, query))


def upgrade_database(path: Path) -> None:
    """Rewrite the metadata, as a merge does."""
    with lock_database(path) as database:
        if (manifest := read_manifest(database, path)) and isinstance(manifest.scheme, DatabaseScheme):
            manifest.scheme.write_metadata(
                database, replace(manifest, version=FORMAT_VERSION), _get_title(path)
            )
            execute_with_retry(database, "COMMIT")


def _get_title(path: Path) -> str:
    return path.stem.encode(errors="replace").decode()


def _parse_key(stem: str) -> list[int]:
    return [int(part) for part in stem.split("/")]


class DatabaseStore(Store[DatabaseScheme]):
    def check_writable(self) -> StoreManifest | None:
        if self.path.exists() and not self.path.is_file():
            raise OutputError(f"{self.path} is a directory or a device; give --out the name of a file.")
        if not (self.is_merging or self.options.overwrite):
            check_absent([self.path], EXISTS_REMEDY)
            check_absent(self._sidecar_paths)
        if not (self._has_content and (self.is_merging or self._is_sqlite())):
            return None
        with open_database(self.path) as database:  # a foreign database may hold more than tiles
            return self._read_existing_manifest(database)

    def open_reader(self, scheme: TilingScheme) -> TileReader:
        return partial(read_tile, self.path, self.scheme)

    def write(self, manifest: StoreManifest, work: WorkDirectory, render_tiles: RenderFunction) -> None:
        if self.is_merging:
            self._merge_tiles(manifest, work, render_tiles)
            return
        staging_directory = work.create_subdirectory("tiles").path
        manifest = replace(
            manifest, tiles=render_tiles(StagedTiles(staging_directory, self.scheme), work, None)
        )
        partial_path = work.path / "output.partial"
        with translate_os_errors(partial_path):
            partial_path.unlink(missing_ok=True)
            with open_database(partial_path) as database:
                database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                database.execute("BEGIN")
                self._commit_tiles(database, staging_directory, manifest, is_new=True)
        if not (self.options.overwrite and self._is_sqlite()):
            self._publish_file(partial_path)
            return
        with lock_database(self.path) as database:  # a running merge finishes first
            self._read_existing_manifest(database)
            if os.name == "nt":  # where an open file cannot be replaced, so no merge can be lost
                database.close()
            self._publish_file(partial_path)

    def _publish_file(self, partial_path: Path) -> None:
        with translate_os_errors(self.path):
            for sidecar in self._sidecar_paths if self.options.overwrite else ():
                sidecar.unlink(missing_ok=True)
        # The sidecars are not deleted after the rename, when they may belong to the next merge.
        commit_output(
            partial_path,
            self.path,
            () if self.options.overwrite else self._sidecar_paths,
            overwrite=self.options.overwrite,
        )

    def _merge_tiles(
        self, manifest: StoreManifest, work: WorkDirectory, render_tiles: RenderFunction
    ) -> None:
        """Merge in one transaction, so that jobs are serialised and a killed job changes nothing."""
        with lock_database(self.path) as database:
            existing = self._read_existing_manifest(database)
            check_levels_unchanged(self.path, manifest, existing)
            with translate_os_errors(self.path):
                status = self.path.stat()
            # Tiles staged before another job's commit would revert it, so the work directory depends on the file.
            work = work.create_subdirectory(compute_fingerprint(status.st_size, status.st_mtime_ns))
            staging_directory = work.create_subdirectory("tiles").path
            read_existing = self.open_reader(self.scheme) if existing else None
            tile_count = render_tiles(
                StagedTiles(staging_directory, self.scheme, read_existing, self.path), work, existing
            )
            with translate_os_errors(self.path):
                self._commit_tiles(
                    database,
                    staging_directory,
                    replace(manifest, tiles=tile_count).merge_into(existing, self.path),
                    is_new=not existing,
                )

    def _commit_tiles(
        self, database: StoreConnection, staging_directory: Path, manifest: StoreManifest, *, is_new: bool
    ) -> None:
        if is_new:
            database.execute(f"PRAGMA application_id = {self.scheme.application_id}")
            database.execute(f"PRAGMA user_version = {self.scheme.user_version}")
            for statement in self.scheme.schema.split(";"):  # executescript would end the transaction
                database.execute(statement)
        # Otherwise each insert that spills the page cache waits for readers, outside the lock timeout.
        database.execute("PRAGMA busy_timeout = 0")
        database.executemany(
            f"INSERT OR REPLACE INTO {self.scheme.tile_table} (zoom_level, tile_column, tile_row, tile_data) "
            "VALUES (?, ?, ?, ?)",
            (
                (*_parse_key(name.rpartition(".")[0]), (staging_directory / name).read_bytes())
                for name in sorted(name for name, _ in self.scheme.iter_files(staging_directory))
            ),
        )
        self.scheme.write_metadata(database, manifest, _get_title(self.path))
        database.execute(f"PRAGMA busy_timeout = {ATTEMPT_SECONDS * 1000}")
        execute_with_retry(database, "COMMIT")

    def _read_existing_manifest(self, database: StoreConnection) -> StoreManifest | None:
        existing = read_manifest(database, self.path)
        if existing is None and execute_with_retry(database, "SELECT 1 FROM sqlite_master").fetchone():
            raise OutputError(
                f"{self.path} was not written by tsdehaze, so it is left alone; choose another --out."
            )
        if not self.is_merging:
            return None
        check_mergeable(self.path, self.scheme, existing)
        return existing

    def _is_sqlite(self) -> bool:
        """An empty file counts: a first merge may be running. Closing the file drops this process's locks."""
        if not self.path.is_file():
            return False
        with translate_os_errors(self.path), self.path.open("rb") as file:
            return file.read(6) in (b"SQLite", b"")

    @property
    def _sidecar_paths(self) -> list[Path]:
        return [self.path.with_name(self.path.name + suffix) for suffix in SIDECAR_SUFFIXES]

    @property
    def _has_content(self) -> bool:
        """A killed first merge leaves an empty file."""
        return self.path.is_file() and self.path.stat().st_size > 0
