"""The base class of the formats that are a directory of GeoTIFF sheets."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from affine import Affine
from isal.isal_zlib import crc32

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.files import translate_os_errors
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Progress, Runner, ignore_progress
from tsdehaze.core.work_directory import WorkDirectory, compute_fingerprint
from tsdehaze.outputs.geotiff.cog import list_sidecars
from tsdehaze.outputs.storage.directory import OutputDirectory
from tsdehaze.outputs.storage.manifest import StoreManifest, select_provenance_tags
from tsdehaze.outputs.transform import OutputTransform
from tsdehaze.outputs.writer import SizeEstimate
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.geo.footprint import WGS84, Bounds, find_footprint, get_world_bounds
from tsdehaze.raster.profile import Block, Georeference, Raster, RasterProfile
from tsdehaze.settings.output import OutputOptions

MAX_SHEETS = 50_000
_DEFAULT_SHEET_SIZE = 4096


class _SheetRaster:
    """A window of a raster that has an affine transform."""

    def __init__(self, raster: Raster, rect: Rect) -> None:
        self._raster, self._rect = raster, rect
        profile = raster.profile
        assert profile.georeference.transform is not None
        georeference = Georeference(
            profile.georeference.crs, profile.georeference.transform @ Affine.translation(rect.left, rect.top)
        )
        tags = {
            domain: items for domain, items in profile.tags.items() if domain not in ("RPC", "GEOLOCATION")
        }
        self.profile = replace(
            profile, height=rect.height, width=rect.width, georeference=georeference, tags=tags
        )

    def read(self, rect: Rect) -> Block:
        return self._raster.read(rect.translate(self._rect.top, self._rect.left))

    def is_empty(self) -> bool:
        bounds = self.profile.bounds
        probes = (next(bounds.split_on_grid(64)), *bounds.split_on_grid(self.profile.region_size))
        return self.profile.supports_nodata and all(self.read(probe).is_empty for probe in probes)


@dataclass(frozen=True)
class SheetWriter(ABC):
    """Splits a raster into sheets. A format's subclass writes the files of one sheet, and any index files."""

    path: Path
    format: str
    output_transform: OutputTransform
    bounds: Bounds
    sheet_size: int
    co: Mapping[str, str]
    overwrite: bool
    is_shared: bool = False

    suffixes: ClassVar[tuple[str, ...]]  # of the files of one sheet
    index_names: ClassVar[tuple[str, ...]] = ()
    uses_runner: ClassVar[bool] = False  # True if `write_sheet` can divide one sheet among the workers

    @classmethod
    def plan(
        cls, path: Path, name: str, profile: RasterProfile, options: OutputOptions, coverage: Coverage
    ) -> Self:
        bounds = get_world_bounds(find_footprint(profile, WGS84))
        sheet_size, output_transform = (
            options.sheet_size or _DEFAULT_SHEET_SIZE,
            cls.choose_transform(profile, options, coverage),
        )
        if (sheet_count := output_transform.profile.bounds.scale_down(sheet_size).area) > MAX_SHEETS:
            raise OptionError(
                f"{path} would get {sheet_count:,} sheets, past the limit of {MAX_SHEETS:,}; raise --sheet-size."
            )
        writer = cls(path, name, output_transform, bounds, sheet_size, dict(options.co), options.overwrite)
        writer.check_writable()
        writer.estimate_size()  # validates the creation options
        return writer

    @staticmethod
    @abstractmethod
    def choose_transform(
        profile: RasterProfile, options: OutputOptions, coverage: Coverage
    ) -> OutputTransform: ...

    @abstractmethod
    def estimate_size(self) -> SizeEstimate: ...

    @abstractmethod
    def write_sheet(self, sheet: Raster, stem: Path, work: WorkDirectory, runner: Runner) -> list[str]:
        """Write a sheet that has valid pixels. Return the names of its files, the image first."""

    def write_index(self, directory: Path, sheets: Mapping[str, Rect], profile: RasterProfile) -> None:  # noqa: B027
        """Write the files of `index_names`."""

    @property
    def sheet_rects(self) -> list[Rect]:
        return list(
            filter(
                self.output_transform.coverage.intersects,
                self.output_transform.profile.bounds.split_on_grid(self.sheet_size),
            )
        )

    def _format_stem(self, rect: Rect) -> str:
        return f"r{rect.top // self.sheet_size:03}_c{rect.left // self.sheet_size:03}"

    def check_writable(self) -> StoreManifest | None:
        directory = OutputDirectory(self.path)
        existing = directory.check_writable(may_exist=self.overwrite)
        directory.check_no_active_merge()
        if self.path.exists():
            names = [
                self._format_stem(rect) + suffix for rect in self.sheet_rects for suffix in self.suffixes
            ]
            names += self.index_names
            # GDAL would apply the external overviews or mask of a previous sheet to the new one.
            sidecars = [sidecar.name for name in names for sidecar in list_sidecars(Path(name))]
            directory.check_no_conflicts(names + sidecars, existing)
        return existing

    def write(self, raster: Raster, work: WorkDirectory, runner: Runner) -> dict[str, object]:
        report_fields = self.output_transform.report_datum_accuracy(raster.profile)
        raster, rects = self.output_transform.apply_to(raster), self.sheet_rects
        work = work.create_subdirectory(
            compute_fingerprint(
                self.format,
                self.sheet_size,
                dict(self.co),
                self.output_transform.target_grid,
                self.output_transform.rgb8,
            )
        )
        staging_directory = work.create_subdirectory("sheets").path
        write = partial(self._write_or_resume_sheet, raster, work)
        if not self.uses_runner or len(rects) >= 4 * runner.worker_count:
            sheet_files = runner.map("sheets", partial(write, Runner()), rects, raster.profile.bounds.area)
        else:  # too few sheets for the workers, so parallelise over the regions of each sheet
            sheet_files = []
            for rect in rects:
                runner.progress_callback(
                    Progress("sheets", len(sheet_files), len(rects), raster.profile.bounds.area)
                )
                sheet_files.append(write(replace(runner, progress_callback=ignore_progress), rect))
            runner.progress_callback(
                Progress("sheets", len(sheet_files), len(rects), raster.profile.bounds.area)
            )
        sheets = {names[0]: rect for names, rect in zip(sheet_files, rects, strict=True) if names}
        if not sheets:
            raise InputError(f"The input gives {self.path} no sheet; check that it has valid pixels.")
        files = [name for names in sheet_files for name in names] + [*self.index_names]
        self.write_index(staging_directory, sheets, raster.profile)
        with translate_os_errors(staging_directory):
            for stale_name in {path.name for path in staging_directory.iterdir()} - set(files):
                (staging_directory / stale_name).unlink()
            size = sum((staging_directory / name).stat().st_size for name in files)
        manifest = StoreManifest(
            self.format, self.bounds, files=tuple(files), tags=select_provenance_tags(raster.profile.tags)
        )
        runner.before_commit()
        OutputDirectory(self.path).publish(staging_directory, manifest, self.check_writable)
        return {"sheets": len(sheets), "bytes": size, **report_fields}

    def _write_or_resume_sheet(
        self, raster: Raster, work: WorkDirectory, runner: Runner, rect: Rect
    ) -> list[str]:
        """Return the names of the sheet's files, the image first; none if the sheet is empty."""
        stem, staging_directory = self._format_stem(rect), work.create_subdirectory("sheets").path
        checkpoints = work.create_array_store("checkpoints")
        with suppress(FileNotFoundError):  # a missing file is written again
            checksums = checkpoints.load_checkpoint(stem)
            if checksums is not None and checksums == _compute_checksums(staging_directory, checksums):
                return list(checksums)
        sheet, sheet_work = _SheetRaster(raster, rect), work.create_subdirectory(stem)
        names = (
            [] if sheet.is_empty() else self.write_sheet(sheet, staging_directory / stem, sheet_work, runner)
        )
        with translate_os_errors(staging_directory):
            checkpoints.save_checkpoint(stem, _compute_checksums(staging_directory, names))
        shutil.rmtree(sheet_work.path, ignore_errors=True)
        return names


def _compute_checksums(directory: Path, names: Iterable[str]) -> dict[str, int]:
    checksums = dict.fromkeys(names, 0)
    for name in checksums:
        with (directory / name).open("rb") as file:
            while chunk := file.read(1 << 20):
                checksums[name] = crc32(chunk, checksums[name])
    return checksums
