"""The GeoTIFF writer: regions are encoded independently, and copied into one file with COG layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tsdehaze.core.array_store import DirectoryArrayStore
from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import check_absent, commit_output, translate_os_errors, write_atomically
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.geotiff.assembly import Assembly
from tsdehaze.outputs.geotiff.codec import TileCodec, get_stored_profile
from tsdehaze.outputs.geotiff.container import CLASSIC_LIMIT, build_header, compute_file_size
from tsdehaze.outputs.geotiff.creation_options import CreationOptions, parse_creation_options
from tsdehaze.outputs.geotiff.regions import encode_levels
from tsdehaze.outputs.geotiff.tags import build_tags
from tsdehaze.outputs.writer import SizeEstimate
from tsdehaze.raster.coverage import FULL_COVERAGE, Coverage
from tsdehaze.raster.profile import Raster, RasterProfile

_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk", ".msk.ovr", ".ovr.aux.xml", ".OVR", ".MSK")
# Typical of aerial photographs: compressed size over raw size, and core seconds per raw gigabyte.
_CODEC_COSTS = {
    "DEFLATE": (0.6, 3),
    "JPEG": (0.1, 1),
    "WEBP": (0.1, 40),
    "LZMA": (0.5, 200),
    "NONE": (1.0, 1),
    "PACKBITS": (1.0, 2),
}
_NODATA_RATIO = 0.0036  # compressed size over raw size, for tiles without a valid pixel
_COPY_SECONDS = 20  # core seconds to store and assemble a gigabyte of such tiles


@dataclass(frozen=True)
class CogWriter:
    path: Path
    profile: RasterProfile
    creation_options: CreationOptions
    overwrite: bool
    coverage: Coverage
    is_shared: bool = False

    @property
    def format(self) -> str:
        return "cog" if self.creation_options.has_overviews else "gtiff"

    @property
    def _raw_bytes(self) -> int:
        return self.profile.raw_bytes * (4 if self.creation_options.has_overviews else 3) // 3

    def estimate_size(self) -> SizeEstimate:
        ratio, seconds = _CODEC_COSTS.get(self.creation_options.compress, (0.7, 12))
        valid_bytes = self._raw_bytes * self.coverage.fraction
        nodata_bytes = self._raw_bytes - valid_bytes
        nodata_size = nodata_bytes * (1 if self.creation_options.compress == "NONE" else _NODATA_RATIO)
        size = int(valid_bytes * ratio + nodata_size)
        return SizeEstimate(1, size, size // 3, (valid_bytes * seconds + nodata_size * _COPY_SECONDS) / 1e9)

    def write(self, raster: Raster, work: WorkDirectory, runner: Runner) -> dict[str, object]:
        profile = get_stored_profile(raster.profile, self.creation_options)
        codec = TileCodec.from_options(self.creation_options, profile)
        with translate_os_errors(self.path):
            assembly = Assembly.from_checkpoint(DirectoryArrayStore(work.path))
        with assembly.copy_in_background() as copy_rows:
            levels = encode_levels(
                raster,
                profile.has_mask_band,
                codec,
                assembly.row_count,
                work,
                runner,
                self.coverage,
                copy_rows,
            )
        with translate_os_errors(self.path):
            tags, sidecar = build_tags(profile, codec, work.path)
            is_bigtiff = self._needs_bigtiff(compute_file_size(tags, levels, is_bigtiff=False))
            assembly.write_file(build_header(tags, levels, is_bigtiff), levels, runner.progress_callback)
        runner.before_commit()
        commit_output(assembly.path, self.path, list_sidecars(self.path), overwrite=self.overwrite)
        if sidecar:
            write_atomically(list_sidecars(self.path)[0], sidecar, durable=True)
        return {"bytes": self.path.stat().st_size, "overviews": len(levels) - 1}

    def _needs_bigtiff(self, classic_size: int) -> bool:
        mode = self.creation_options.bigtiff
        if classic_size >= CLASSIC_LIMIT and mode == "NO":
            raise OutputError(
                f"{self.path} would pass the 4 GiB limit of classic TIFF; drop --co BIGTIFF=NO."
            )
        # IF_SAFER leaves room for a later edit in place, which a classic file near its limit would not survive.
        return (
            classic_size >= CLASSIC_LIMIT
            or mode == "YES"
            or (mode == "IF_SAFER" and self._raw_bytes >= CLASSIC_LIMIT)
        )


def plan_cog(
    path: Path,
    profile: RasterProfile,
    co: Mapping[str, str],
    *,
    overwrite: bool,
    has_overviews: bool = True,
    coverage: Coverage = FULL_COVERAGE,
) -> CogWriter:
    creation_options = parse_creation_options(co, profile, has_overviews=has_overviews)
    if path.exists() and not path.is_file():
        raise OutputError(f"{path} is a directory or a device; give --out the name of a file.")
    if not overwrite:
        check_absent([path, *list_sidecars(path)])
    return CogWriter(path, profile, creation_options, overwrite, coverage)


def list_sidecars(path: Path) -> list[Path]:
    """Return the paths that GDAL would read as sidecars of the GeoTIFF at `path`."""
    return [path.with_name(path.name + suffix) for suffix in _SIDECAR_SUFFIXES]
