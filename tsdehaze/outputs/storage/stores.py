"""Writing tiles to a store, as a new output or merged into an existing one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

import numpy as np

from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import HAS_SYNCFS, sync_file_system, translate_os_errors, write_atomically
from tsdehaze.core.rect import RectIndex
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.pyramid.renderer import ReadSet, TileAccessor
from tsdehaze.outputs.storage.directory import OutputDirectory, has_tile_signature
from tsdehaze.outputs.storage.manifest import REPLACING, StoreManifest, contains_bounds
from tsdehaze.outputs.tiling.grids import Tile, TileReader
from tsdehaze.outputs.tiling.scheme import TilingScheme, read_if_exists
from tsdehaze.settings.output import OutputOptions

# Renders the tiles into a store with the given existing manifest, and returns the file count.
type RenderFunction = Callable[[TileAccessor, WorkDirectory, StoreManifest | None], int]
# Called with the path of a foreign tile that is about to be replaced; raises to prevent that. Must be picklable.
type ConflictHandler = Callable[[OutputDirectory, str], None]
EXISTS_REMEDY = "--overwrite to replace it, or --merge to composite over it"


@dataclass(frozen=True)
class Store[Scheme: TilingScheme](ABC):
    """The destination of a pyramid. `boxes` cover the input in grid units, and `bounds_key` identifies it."""

    path: Path
    scheme: Scheme
    options: OutputOptions
    is_merging: bool
    boxes: np.ndarray
    bounds_key: str

    @abstractmethod
    def check_writable(self) -> StoreManifest | None:
        """Raise OutputError if the store must not be written. Return its existing manifest."""

    @abstractmethod
    def open_reader(self, scheme: TilingScheme) -> TileReader:
        """Return a reader of the existing tiles of `scheme`, which takes no lock."""

    def check_foreign_tiles(self, level: int) -> None:  # noqa: B027
        """Raise OutputError if merging at `level` would replace imagery that tsdehaze did not write."""

    def create_report_fields(self, manifest: StoreManifest) -> dict[str, object]:
        """Log, and return for the report, what the user has left to do after `write`."""
        return {}

    @abstractmethod
    def write(self, manifest: StoreManifest, work: WorkDirectory, render_tiles: RenderFunction) -> None:
        """Call `render_tiles`, which runs `Runner.before_commit` last, and commit the tiles."""


@dataclass(frozen=True)
class StagedTiles:
    """Tiles in the work directory, overlaid on the `existing` ones. Readers of the store do not see them yet."""

    root: Path
    scheme: TilingScheme
    existing: TileReader | None = None
    store: Path | None = None

    @property
    def is_merging(self) -> bool:
        return self.existing is not None

    def describe_tile(self, tile: Tile) -> str:
        return f"The tile {self.scheme.get_stems(tile)[0]} of {self.store}"

    def get(self, tile: Tile) -> bytes | None:
        copies = {read_if_exists(self.root / name) for name in self.scheme.get_paths(tile)}
        return (copies.pop() if len(copies) == 1 else None) or (
            self.existing(tile) if self.existing else None
        )

    def put(self, tile: Tile, data: bytes, read_set: ReadSet) -> bool:
        with translate_os_errors(self.root):
            for name in self.scheme.get_paths(tile):
                path = f"{self.root}/{name}"  # pathlib would take as long as encoding the tile
                try:
                    self._write_file(path, data)
                except FileNotFoundError:
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
                    self._write_file(path, data)
        return True

    def _write_file(self, path: str, data: bytes) -> None:
        if self.is_merging:  # a rerun would read a truncated tile as background
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(Path(path), data)
        else:
            with open(path, "wb") as file:  # noqa: PTH123
                file.write(data)


@dataclass(frozen=True)
class LiveTiles:
    """The tiles of the output directory itself, which other jobs may modify concurrently."""

    directory: OutputDirectory
    scheme: TilingScheme
    conflict_handler: ConflictHandler
    read_tile: TileReader
    is_merging: bool = True

    def describe_tile(self, tile: Tile) -> str:
        return str(self.directory.path / self.scheme.get_paths(tile)[0])

    def get(self, tile: Tile) -> bytes | None:
        # Windows cannot replace a file that is being read.
        needs_lock = os.path.lexists(self.describe_tile(tile))
        with self.directory.acquire_lock() if needs_lock else nullcontext():
            return self.read_tile(tile)

    def put(self, tile: Tile, data: bytes, read_set: ReadSet) -> bool:
        names = self.scheme.get_paths(tile)
        with self.directory.acquire_lock():
            if any(self.read_tile(other) != previous_data for other, previous_data in read_set.items()):
                return False
            for name in names:
                if not has_tile_signature(read_if_exists(self.directory.path / name) or b""):
                    self.conflict_handler(self.directory, name)
            for name in names:
                self.directory.write(name, data)
        return True


class DirectoryStore(Store[TilingScheme]):
    @property
    def directory(self) -> OutputDirectory:
        return OutputDirectory(self.path, self.scheme.state_directory)

    @property
    def conflict_handler(self) -> ConflictHandler:
        return _reject_foreign_tile

    def check_writable(self) -> StoreManifest | None:
        existing = self.directory.check_writable(
            may_exist=self.is_merging or self.options.overwrite, remedy=EXISTS_REMEDY
        )
        if self.is_merging:
            check_mergeable(self.path, self.scheme, existing)
        else:
            self.directory.check_no_active_merge()
        self.check_conflicts(existing)
        return existing

    def open_reader(self, scheme: TilingScheme) -> TileReader:
        return scheme.open_reader(self.path)

    def check_conflicts(self, existing: StoreManifest | None) -> None:
        """Raise OutputError if the job would replace a file that tsdehaze did not write."""
        self.directory.check_no_conflicts(self.scheme.metadata_files, existing)
        # A batch merges thousands of times, and each tile is checked as it is replaced.
        if not (self.is_merging and existing and self.scheme.is_exclusive):
            with translate_os_errors(self.path):
                self._check_tiles(existing)

    def _check_tiles(self, existing: StoreManifest | None) -> None:
        get_index = cache(lambda level: RectIndex(self.scheme.tile_grid.find_tile_ranges(self.boxes, level)))
        for name, tile in self.scheme.iter_files(self.path):
            if tile and (
                self.scheme.is_exclusive or get_index(tile.level).find_intersecting(tile.index_rect)
            ):
                if not self.directory.is_generated_tile(name):
                    self._check_foreign_tile(name)
                elif not (existing or self.options.overwrite):
                    raise OutputError(
                        f"{self.path} holds tiles with no manifest; add --overwrite to replace them."
                    )

    def _check_foreign_tile(self, name: str) -> None:
        raise self.directory.create_conflict_error(name)

    def write(self, manifest: StoreManifest, work: WorkDirectory, render_tiles: RenderFunction) -> None:
        if self.is_merging:
            with self.directory.register_merge():
                self._merge_tiles(manifest, work, render_tiles)
            return
        staging_directory = work.create_subdirectory("tiles").path
        tile_count = render_tiles(StagedTiles(staging_directory, self.scheme), work, None)
        with translate_os_errors(staging_directory):
            files = self.scheme.build_metadata(staging_directory, manifest, self.directory.title)
            for name, content in files.items():
                (staging_directory / name).unlink(missing_ok=True)  # of an interrupted run
                if content is not None:
                    (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging_directory / name).write_bytes(content)
        manifest = replace(manifest, tiles=tile_count, files=tuple(files))
        self.directory.publish(staging_directory, manifest, self.check_writable)

    def _merge_tiles(
        self, manifest: StoreManifest, work: WorkDirectory, render_tiles: RenderFunction
    ) -> None:
        with self.directory.acquire_lock():
            self.check_writable()  # the directory may have changed since planning
            self.directory.upgrade_store()
            check_levels_unchanged(self.path, manifest, existing := self.directory.read_manifest())
            self.directory.write_manifest(
                replace(manifest, unfinished=(self.bounds_key,)).merge_into(existing, self.path)
            )
        tiles = LiveTiles(self.directory, self.scheme, self.conflict_handler, self.open_reader(self.scheme))
        render_tiles(tiles, work, existing)
        if HAS_SYNCFS:  # otherwise `OutputDirectory.write` has synced each tile
            with translate_os_errors(self.path):
                sync_file_system(self.path)
        with self.directory.acquire_lock():
            manifest = manifest.merge_into(self.directory.read_manifest(), self.path)
            unfinished = tuple(
                bounds_key
                for bounds_key in manifest.unfinished
                if not contains_bounds(self.bounds_key, bounds_key)
            )
            self.directory.write_metadata(replace(manifest, unfinished=unfinished))


def read_merged_scheme(path: Path, format_name: str, options: OutputOptions) -> TilingScheme | None:
    """Return the scheme of the directory that a job merges into, if it exists and has the job's format."""
    manifest = OutputDirectory(path).check_writable(may_exist=True) if options.merge else None
    return manifest.scheme if manifest and manifest.format == format_name else None


def check_mergeable(path: Path, scheme: TilingScheme, existing: StoreManifest | None) -> None:
    if existing and REPLACING in existing.unfinished:
        raise OutputError(f"{path} was left half replaced; run the job that was replacing it again.")
    if existing is None:
        return
    existing_fields = vars(existing.scheme) if existing.scheme else {"format": existing.format}
    for name in (field.name for field in fields(scheme) if field.name not in scheme.variant_fields):
        if existing_fields[name] != getattr(scheme, name):
            raise OutputError(
                f"{path} was written with --{name.replace('_', '-')} {existing_fields[name]}; "
                "merge with the same, or choose another --out."
            )


def check_levels_unchanged(path: Path, manifest: StoreManifest, existing: StoreManifest | None) -> None:
    """A merge that was planned for another coarsest level would leave stale or missing ancestors."""
    if (
        existing
        and manifest.scheme
        and manifest.scheme.has_ancestors
        and existing.levels[0] != manifest.levels[0]
    ):
        raise OutputError(
            f"Another job rewrote {path} during the run: its levels start at {existing.levels[0]}, "
            f"not {manifest.levels[0]}; rerun to merge into it."
        )


def _reject_foreign_tile(directory: OutputDirectory, name: str) -> None:
    raise directory.create_conflict_error(name)
