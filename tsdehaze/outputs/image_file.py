"""A single JPEG, PNG or JPEG 2000 file with a world file. GDAL encodes it from an uncompressed scratch GeoTIFF."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import rasterio
import rasterio.shutil
from affine import Affine
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from tsdehaze.core.errors import InputError, OptionError, OutputError
from tsdehaze.core.files import check_absent, commit_file, commit_output, translate_os_errors
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.codecs.jpeg_segments import insert_metadata_segments, read_metadata_segments
from tsdehaze.outputs.geotiff.cog import list_sidecars, plan_cog
from tsdehaze.outputs.transform import OutputTransform, plan_transform
from tsdehaze.outputs.writer import OutputWriter, SizeEstimate
from tsdehaze.raster.coverage import FULL_COVERAGE, Coverage
from tsdehaze.raster.io.orientation import IDENTITY, Orientation
from tsdehaze.raster.io.source import RASTER_SUFFIXES, open_source
from tsdehaze.raster.profile import Block, Raster, RasterProfile
from tsdehaze.raster.rgb8 import Rgb8Raster
from tsdehaze.settings.formats import find_format_by_suffix
from tsdehaze.settings.output import OutputOptions

PRJ_OWNER_SUFFIXES = RASTER_SUFFIXES | {".shp"}  # files of the same stem share one .prj file
_SCRATCH_OPTIONS = {"COMPRESS": "NONE", "BLOCKSIZE": "128"}


class _Codec(NamedTuple):
    driver: str
    world_file_suffix: str
    max_side_length: int
    size_ratio: float  # typical of aerial photographs
    seconds_per_gigabyte: float


_CODECS = {
    "jpeg": _Codec("JPEG", ".jgw", 65500, 0.15, 6),
    "png": _Codec("PNG", ".pgw", 1_000_000, 0.6, 25),
    "jp2": _Codec("JP2OpenJPEG", ".j2w", 2**24, 0.45, 90),
}


@dataclass(frozen=True)
class ImageFileWriter:
    path: Path
    format: str
    output_transform: OutputTransform
    options: OutputOptions
    sidecars: tuple[Path, ...]
    is_shared: bool = False

    def estimate_size(self) -> SizeEstimate:
        codec, raw_bytes = _CODECS[self.format], self.output_transform.profile.raw_bytes
        seconds = raw_bytes * codec.seconds_per_gigabyte / 1e9 + self.output_transform.estimate_warp_seconds()
        return SizeEstimate(1, int(raw_bytes * codec.size_ratio), raw_bytes * 4 // 3, seconds)

    def write(self, raster: Raster, work: WorkDirectory, runner: Runner) -> dict[str, object]:
        raster = self.output_transform.apply_to(raster)
        if not _is_storable(self.format, raster.profile):
            raster = Rgb8Raster(raster, prefer_mask=self.format == "jpeg")
        origin, segments = raster.profile.jpeg_origin, b""
        if origin and self.format == "jpeg":
            with translate_os_errors(self.path):
                segments = read_metadata_segments(Path(origin.path))
        raster = _create_stored_view(
            raster, self.format, origin.orientation if origin and segments else IDENTITY
        )
        scratch_path = work.path / "scratch.tif"
        if not scratch_path.exists():  # else a resumed job has completed it
            writer = plan_cog(
                scratch_path, raster.profile, _SCRATCH_OPTIONS, overwrite=True, has_overviews=False
            )
            writer.write(raster, work.create_subdirectory("scratch"), runner)
        with translate_os_errors(self.path):
            directory = work.create_subdirectory("image").path
            encoded_path = directory / self.path.name
            self._encode_file(scratch_path, encoded_path, raster.profile)
            if segments:
                insert_metadata_segments(encoded_path, segments, work.path / "photograph")
                (work.path / "photograph").replace(encoded_path)
            self._write_georeference(encoded_path, raster.profile)
            runner.before_commit()
            commit_output(encoded_path, self.path, self.sidecars, overwrite=self.options.overwrite)
            for sidecar in list(directory.glob("[!.]*")):
                commit_file(sidecar, self.path.with_name(sidecar.name), durable=True)
        return {"bytes": self.path.stat().st_size}

    def _encode_file(self, scratch_path: Path, path: Path, profile: RasterProfile) -> None:
        quality = self.options.quality
        options: dict[str, object] = {}
        if self.format == "jpeg":
            options = {"QUALITY": quality or 95, "WRITE_EXIF_METADATA": "NO"}
        elif self.format == "png":
            options = {"ZLEVEL": 3}
        elif quality in (None, 100):
            options = {"REVERSIBLE": "YES", "QUALITY": 100, "CODEC": "JP2"}
        else:
            options = {"QUALITY": quality, "CODEC": "JP2"}
        # The .aux.xml file holds the CRS, GCPs and nodata. A plain photograph needs none.
        georeference = profile.georeference
        needs_sidecar = (
            georeference.crs or georeference.gcps or "RPC" in profile.tags or profile.nodata is not None
        )
        try:
            with rasterio.Env(GDAL_PAM_ENABLED=bool(needs_sidecar)):
                rasterio.shutil.copy(scratch_path, path, driver=_CODECS[self.format].driver, **options)
        except (RasterioError, CPLE_BaseError) as error:
            raise OutputError(f"{self.path} cannot be written ({error}); check the free space.") from error

    def _write_georeference(self, path: Path, profile: RasterProfile) -> None:
        crs, transform = profile.georeference.crs, profile.georeference.transform
        if transform is None:
            return
        centred = transform @ Affine.translation(0.5, 0.5)
        terms = centred.a, centred.d, centred.b, centred.e, centred.c, centred.f
        world_file = path.with_suffix(_CODECS[self.format].world_file_suffix)
        world_file.write_text("".join(f"{term!r}\n" for term in terms))
        if crs and self.path.with_suffix(".prj") in self.sidecars:
            path.with_suffix(".prj").write_text(crs.to_wkt(), encoding="utf-8")


def plan_image_file(
    path: Path, name: str, profile: RasterProfile, options: OutputOptions, coverage: Coverage
) -> OutputWriter:
    transform = plan_transform(
        profile, options.dst_crs, options.parse_pixel_size(), options.rgb8, FULL_COVERAGE
    )
    codec, shape = _CODECS[name], transform.profile.bounds.shape
    if max(shape) > codec.max_side_length:
        raise OptionError(
            f"{path} would be {shape[1]:,} x {shape[0]:,} px, past the {codec.max_side_length:,} px a side of "
            f"{name}; write a GeoTIFF, or give a coarser --res."
        )
    if path.exists() and not path.is_file():
        raise OutputError(f"{path} is a directory or a device; give --out the name of a file.")
    sidecars = [*list_sidecars(path), path.with_suffix(codec.world_file_suffix)]
    other_suffixes = PRJ_OWNER_SUFFIXES - {path.suffix.lower()}
    if not any(
        path.with_suffix(case).exists() for suffix in other_suffixes for case in (suffix, suffix.upper())
    ):
        sidecars.append(path.with_suffix(".prj"))
    if not options.overwrite:
        check_absent([path, *sidecars])
    return ImageFileWriter(path, name, transform, options, tuple(sidecars))


def list_world_files(path: Path) -> list[Path]:
    """Return the world file that an image output at `path` has, or nothing for another format."""
    spec = find_format_by_suffix(path.suffix)
    return [path.with_suffix(_CODECS[spec.name].world_file_suffix)] if spec and spec.name in _CODECS else []


def find_image_errors(path: Path) -> list[str]:
    """Decode every pixel of the image at `path`."""
    try:
        source = open_source(path, is_imagery=False)
        for chunk in source.list_chunks():
            source.read(chunk)
    except InputError as error:
        return [str(error)]
    return []


def _is_storable(name: str, profile: RasterProfile) -> bool:
    """Whether the format can hold the bands and the validity of `profile` without conversion to 8-bit RGB."""
    if name == "jp2":
        is_display = profile.dtype == "uint8" and len(profile.bands) <= 3
        return profile.dtype in ("uint8", "uint16", "int16") and not (profile.has_mask_band and is_display)
    colour_count = len(profile.colour_bands)
    has_plain_layout = profile.colour_bands == tuple(range(colour_count)) and len(profile.bands) == (
        colour_count + (profile.alpha_band is not None)
    )
    if name == "jpeg":
        return has_plain_layout and profile.value_range.saturates and profile.dtype == "uint8"
    is_display = (profile.dtype, profile.value_range.white) in (("uint8", 255), ("uint16", 65535))
    return has_plain_layout and is_display and not profile.has_mask_band and profile.nodata is None


@dataclass(frozen=True)
class _StoredView:
    """`source` in the pixel order that `orientation` turns into the displayed one, black where it is invalid."""

    profile: RasterProfile
    source: Raster
    orientation: Orientation

    def read(self, rect: Rect) -> Block:
        pixels, valid = self.source.read(self.orientation.to_displayed_rect(rect, self.profile.bounds.shape))
        pixels = self.orientation.restore_array(pixels[..., : len(self.profile.bands)])
        if valid is not None:
            valid = self.orientation.restore_array(valid)
            pixels[~valid] = 0
        return Block(pixels, valid)


def _create_stored_view(raster: Raster, name: str, orientation: Orientation) -> Raster:
    """JPEG has no alpha and is lossy, so validity becomes the mask that GDAL appends, over black pixels."""
    if name != "jpeg":
        return raster
    profile = raster.profile
    height, width = orientation.orient_shape(profile.bounds.shape)
    # The metadata of a JPEG input is copied verbatim, so GDAL must not write it again.
    tags = {domain: tags for domain, tags in profile.tags.items() if domain in ("", "RPC")}
    profile = replace(
        profile,
        height=height,
        width=width,
        bands=profile.bands[: len(profile.colour_bands)],
        alpha_band=None,
        nodata=None,
        has_mask_band=profile.supports_nodata,
        tags=tags if profile.jpeg_origin else profile.tags,
    )
    return _StoredView(profile, raster, orientation)
