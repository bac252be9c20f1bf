"""An output directory, which may also hold files of other programs."""

import errno
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import (
    HAS_SYNCFS,
    commit_file,
    replace_atomically,
    sync_path,
    sync_tree,
    translate_os_errors,
)
from tsdehaze.outputs.codecs.tiles import is_signed
from tsdehaze.outputs.storage.locking import ATTEMPT_SECONDS, iter_lock_attempts
from tsdehaze.outputs.storage.manifest import FORMAT_VERSION, REPLACING, StoreManifest, format_bounds_key
from tsdehaze.outputs.tiling.scheme import TilingScheme, read_if_exists

CDB_STATE_DIRECTORY = "ExtMetadata/tsdehaze"  # the root of a CDB may hold only the standard's entries
_MERGE_LOCK_PATTERN = "merge-*.lock"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputDirectory:
    """`state_directory` is where a new store keeps its state. That of an existing CDB is detected."""

    path: Path
    state_directory: str = TilingScheme.state_directory

    @property
    def metadata_directory(self) -> Path:
        """Holds the manifest, the locks and temporary files."""
        cdb_directory = self.path / CDB_STATE_DIRECTORY
        return cdb_directory if cdb_directory.is_dir() else self.path / self.state_directory

    @property
    def title(self) -> str:
        return self.path.resolve().name

    def find_state_file(self, name: str) -> Path | None:
        """Also look where release 0.1.0 kept the state of a CDB, from which `move_state` may be moving it."""
        # The second look at `metadata_directory` finds a file that was moved after the first.
        for _ in range(2):
            for directory in (self.metadata_directory, self.path / TilingScheme.state_directory):
                if os.path.lexists(directory / name):
                    return directory / name
        return None

    def read_manifest(self) -> StoreManifest | None:
        while path := self.find_state_file("store.json"):
            if (text := read_if_exists(path)) is not None:
                return StoreManifest.from_json(text, self.path)
            if os.path.lexists(path):  # a dangling link
                break
        return None

    def move_state(self) -> None:
        """Move the state from where release 0.1.0 kept it. The caller must hold the lock."""
        previous_directory = self.path / TilingScheme.state_directory
        if previous_directory == self.metadata_directory or not previous_directory.is_dir():
            return
        self.check_no_active_merge(previous_directory)
        with translate_os_errors(self.path):
            for path in (*previous_directory.glob("foreign-*"), *previous_directory.glob("store.json")):
                if not (self.metadata_directory / path.name).exists():
                    commit_file(path, self.metadata_directory / path.name)
            sync_path(self.metadata_directory)
            shutil.rmtree(previous_directory)

    def check_writable(
        self, *, may_exist: bool, remedy: str = "--overwrite to replace it"
    ) -> StoreManifest | None:
        """Return the existing manifest, if any. Raise OutputError if the existing output must not be changed."""
        if self.path.exists() and not self.path.is_dir():
            raise OutputError(
                f"{self.path} is a file, but this format is a directory; give --out another name."
            )
        manifest = self.read_manifest()
        if manifest and not may_exist and REPLACING not in manifest.unfinished:
            raise OutputError(f"{self.path} holds an existing output ({manifest.format}); add {remedy}.")
        return manifest

    def check_no_conflicts(self, names: Iterable[str], existing: StoreManifest | None) -> None:
        """Raise OutputError if one of `names` exists and the manifest does not list it. Not for tile paths."""
        generated_names = set(existing.files if existing else ())
        for name in names:
            if name not in generated_names and os.path.lexists(self.path / name):
                raise self.create_conflict_error(name)

    def create_conflict_error(self, name: str) -> OutputError:
        return OutputError(
            f"{self.path / name} exists, and tsdehaze did not write it; move it, or change --out."
        )

    def is_generated_tile(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and has_tile_signature(path.read_bytes())

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold a lock that excludes other threads, processes and machines."""
        with translate_os_errors(self.path):
            self.metadata_directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.metadata_directory / "lock")
            # Every write creates a temporary file in `metadata_directory`, so its mtime is the heartbeat.
            for _ in iter_lock_attempts(self.path, self.metadata_directory):
                with suppress(Timeout):
                    lock.acquire(timeout=ATTEMPT_SECONDS, poll_interval=0.002)
                    break
            try:
                yield
            finally:
                lock.release()

    @contextmanager
    def register_merge(self) -> Iterator[None]:
        """Hold a lock that excludes `publish` but not other merges. A killed process releases it."""
        lock_path = self.metadata_directory / _MERGE_LOCK_PATTERN.replace("*", secrets.token_hex(6))
        lock = FileLock(lock_path)
        with self.acquire_lock():
            self._delete_stale_merge_locks()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                lock_path.unlink()

    def check_no_active_merge(self, directory: Path | None = None) -> None:
        with translate_os_errors(self.path):
            if any(map(_is_locked, (directory or self.metadata_directory).glob(_MERGE_LOCK_PATTERN))):
                raise OutputError(
                    f"Another tsdehaze job is merging into {self.path}; wait for it to finish, and rerun."
                )

    def _delete_stale_merge_locks(self) -> None:
        for lock_path in self.metadata_directory.glob(_MERGE_LOCK_PATTERN):
            if not _is_locked(lock_path):
                lock_path.unlink(missing_ok=True)

    def write(self, name: str, content: bytes, *, durable: bool = False) -> None:
        """Write a file atomically. The caller must hold the lock.

        A replacement is always synced first. Without `durable`, a new file may be left to `sync_file_system`.
        """
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        exists = os.path.lexists(path)
        durable = durable or exists or not HAS_SYNCFS
        with replace_atomically(
            path, directory=self.metadata_directory, durable=durable, overwrite=exists
        ) as partial:
            partial.write_bytes(content)

    def write_manifest(self, manifest: StoreManifest) -> None:
        for partial_path in self.metadata_directory.glob(".*.partial"):  # of a run that was killed
            partial_path.unlink()
        name = (self.metadata_directory / "store.json").relative_to(self.path).as_posix()
        self.write(name, manifest.to_json().encode(), durable=True)
        sync_path(self.metadata_directory)

    def write_metadata(self, manifest: StoreManifest) -> None:
        """Write `manifest`, the generated files that have changed, and missing templates. Needs the lock."""
        assert manifest.scheme is not None
        with translate_os_errors(self.path):
            files = manifest.scheme.build_metadata(self.path, manifest, self.title)
            self.check_no_conflicts(files, self.read_manifest())
            # A file is listed before it exists, or else an interruption would make it foreign.
            if (existing := self.read_manifest()) and not files.keys() <= set(existing.files):
                self.write_manifest(replace(existing, files=tuple(dict.fromkeys((*existing.files, *files)))))
            for name, content in files.items():
                if content is not None and read_if_exists(self.path / name) != content:
                    self.write(name, content, durable=True)
            self.write_templates(manifest.scheme)
            self.write_manifest(replace(manifest, files=tuple(dict.fromkeys((*manifest.files, *files)))))

    def write_templates(self, scheme: TilingScheme) -> None:
        for name, content in scheme.build_templates(self.path).items():
            if content is None:
                (self.path / name).mkdir(parents=True, exist_ok=True)
            elif not os.path.lexists(self.path / name):
                self.write(name, content, durable=True)

    def upgrade_store(self, *, rewrites_metadata: bool = False) -> None:
        """Migrate a store of release 0.1.0; a rerun completes an interrupted call. Needs the lock.

        With `rewrites_metadata`, the metadata of a current store is rewritten too.
        """
        self.move_state()
        manifest = self.read_manifest()
        if not (manifest and manifest.scheme and (manifest.is_outdated or rewrites_metadata)):
            return
        if manifest.is_outdated:
            log.info("Upgrading %s, which an earlier release wrote.", self.path)
            with translate_os_errors(self.path):
                for name, content in manifest.scheme.iter_upgraded_tiles(self.path):
                    self.write(name, content)
        self.write_metadata(replace(manifest, version=FORMAT_VERSION))

    def publish(
        self,
        staging_directory: Path,
        manifest: StoreManifest,
        check_writable: Callable[[], StoreManifest | None],
    ) -> None:
        """Replace the existing output with the complete one in `staging_directory`.

        `check_writable` repeats the check of the planning, because the directory may have changed since.
        """
        checked_record = check_writable()
        with self.acquire_lock(), self._stage_on_output_device(staging_directory) as staging_directory:
            self.check_no_active_merge()
            self._delete_stale_merge_locks()
            if (existing := self.read_manifest()) != checked_record:  # another job committed since the check
                check_writable()
            sync_tree(staging_directory)
            if existing:
                self.write_manifest(replace(existing, unfinished=(REPLACING,)))
                self._delete_files(existing.files)
            for scheme in {existing and existing.scheme, manifest.scheme}:
                self._delete_files(self._iter_generated_tiles(scheme) if scheme else ())
            self.write_manifest(replace(manifest, unfinished=(REPLACING,)))
            try:
                _move_tree(staging_directory, self.path)
            except FileExistsError as error:
                # A rerun deletes the files that the manifest lists, so list only those that were moved in.
                files = tuple(name for name in manifest.files if not (staging_directory / name).exists())
                self.write_manifest(replace(manifest, files=files, unfinished=(REPLACING,)))
                raise self.create_conflict_error(error.filename2 or error.filename) from None
            if manifest.scheme:
                self.write_templates(manifest.scheme)
            self.write_manifest(manifest)
            sync_path(self.path.parent)

    @contextmanager
    def _stage_on_output_device(self, staging_directory: Path) -> Iterator[Path]:
        """Copy from another file system first, so that a full disk leaves the existing output intact."""
        incoming_directory = self.metadata_directory / "incoming"
        shutil.rmtree(incoming_directory, ignore_errors=True)  # of a killed job
        if staging_directory.stat().st_dev == self.metadata_directory.stat().st_dev:
            yield staging_directory
            return
        try:
            for directory, _, names in staging_directory.walk():
                target_directory = incoming_directory / directory.relative_to(staging_directory)
                target_directory.mkdir()
                for name in names:
                    shutil.copyfile(directory / name, target_directory / name)
            yield incoming_directory
        finally:
            shutil.rmtree(incoming_directory, ignore_errors=True)

    def clear(self) -> None:
        """Delete the manifest, and the files that tsdehaze wrote. `validate` fails if this is interrupted."""
        with self.acquire_lock():
            self.check_no_active_merge()
            self.move_state()
            if manifest := self.read_manifest():
                self.write_manifest(replace(manifest, unfinished=(format_bounds_key(manifest.bounds),)))
                self._delete_files(
                    [
                        *manifest.files,
                        *(self._iter_generated_tiles(manifest.scheme) if manifest.scheme else ()),
                    ]
                )
                (self.metadata_directory / "store.json").unlink()

    def _iter_generated_tiles(self, scheme: TilingScheme) -> Iterator[str]:
        return (name for name, tile in scheme.iter_files(self.path) if tile and self.is_generated_tile(name))

    def _delete_files(self, names: Iterable[str]) -> None:
        parents: set[Path] = set()
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            parents.update(Path(name).parents[:-1])
        for directory in sorted(parents, reverse=True):
            with suppress(OSError):  # not empty
                (self.path / directory).rmdir()


def has_tile_signature(tile: bytes) -> bool:
    """An empty file counts as signed, since a power failure can truncate a new tile."""
    return not tile or is_signed(tile)


def _is_locked(lock_path: Path) -> bool:
    try:
        with FileLock(lock_path, blocking=False):
            return False
    except Timeout:
        return True


def _move_tree(source: Path, target: Path) -> None:
    """Rename whole directories where possible. Files go last, since metadata makes an output look complete."""
    for entry in sorted(source.iterdir(), key=lambda entry: (entry.is_file(), entry.suffix != ".tif")):
        target_path = target / entry.name
        if entry.is_file():
            commit_file(entry, target_path, overwrite=False)
        elif not _try_rename_directory(entry, target_path):
            target_path.mkdir(exist_ok=True)
            _move_tree(entry, target_path)
    sync_path(target)


def _try_rename_directory(source: Path, target: Path) -> bool:
    """Return False if `target` exists or is on another mount. This rename cannot replace any file."""
    if os.path.lexists(target):
        return False
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EEXIST, errno.ENOTEMPTY):
            raise
        return False
    return True
