"""Planning the writer of a format, and querying an existing store."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tsdehaze.outputs.formats import import_format
from tsdehaze.outputs.writer import OutputWriter
from tsdehaze.raster.coverage import FULL_COVERAGE, Coverage
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.formats import FormatSpec, find_format_by_suffix
from tsdehaze.settings.output import OutputOptions, choose_format

if TYPE_CHECKING:
    from tsdehaze.outputs.storage.manifest import StoreManifest


def plan_output(
    path: Path, profile: RasterProfile, options: OutputOptions, coverage: Coverage = FULL_COVERAGE
) -> OutputWriter:
    """Validate the options and check that `path` may be written. Nothing is written."""
    name = choose_format(path, options).name
    return import_format(name).plan(path, name, profile, options, coverage)


def check_foreign_imagery(path: Path, profile: RasterProfile, options: OutputOptions) -> None:
    """Raise OutputError if writing `profile` would replace pixels that tsdehaze did not write, without --merge.

    For callers that plan with `merge=True` on the user's behalf; `options` are the user's. Only a format with
    `replaces_foreign_tiles` needs this check: the others refuse foreign tiles even with --merge.
    """
    from tsdehaze.outputs.pyramid.writer import PyramidWriter

    if options.merge or not (path.is_dir() and choose_format(path, options).replaces_foreign_tiles):
        return
    # With a background, planning skips the measurement of flat fill.
    writer = plan_output(path, profile, replace(options, merge=True, background="grey"))
    assert isinstance(writer, PyramidWriter)
    writer.store.check_foreign_tiles(writer.manifest.levels[1])


def is_mergeable(path: Path, options: OutputOptions) -> bool:
    """Return whether a batch writes all its inputs to one store, as opposed to one output per input."""
    return _choose_batch_format(path, options).is_mergeable


def get_output_suffix(path: Path, options: OutputOptions) -> str:
    """Return the suffix of a batch's outputs, such as ".tif", or "" for a directory."""
    return next(iter(_choose_batch_format(path, options).suffixes), "")


def _choose_batch_format(path: Path, options: OutputOptions) -> FormatSpec:
    """Unless `path` is a database, it is a directory whose suffix does not determine the format."""
    is_database = (spec := find_format_by_suffix(path.suffix)) and spec.is_mergeable
    return choose_format(path if is_database else Path("sheet" if options.format else "sheet.tif"), options)


def read_store_identity(path: Path) -> str:
    """Return the ID that distinguishes the store from others written to `path`, or "" before its first merge."""
    manifest = read_store_manifest(path)
    return manifest.identity if manifest else ""


def read_store_manifest(path: Path) -> StoreManifest | None:
    from tsdehaze.outputs.storage.database import open_database, read_manifest
    from tsdehaze.outputs.storage.directory import OutputDirectory

    if path.is_file():
        with open_database(path) as database:
            return read_manifest(database, path)
    return OutputDirectory(path).read_manifest()
