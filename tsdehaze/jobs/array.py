"""Dehazing a NumPy array."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import ProgressCallback
from tsdehaze.mosaic.joined import dehaze_raster
from tsdehaze.pipeline.context import merge_settings, open_job
from tsdehaze.pipeline.exposure import resolve_exposure
from tsdehaze.pipeline.look import apply_look
from tsdehaze.raster.bands import select_colour_bands
from tsdehaze.raster.encoding import infer_encoding, read_sample
from tsdehaze.raster.io.header import MAX_BANDS
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.profile import Band, RasterProfile
from tsdehaze.settings.job import Settings
from tsdehaze.settings.output import OutputOptions

_FILE_SETTINGS = (
    *("field", "save_field", "protect", "match", "report", "preview", "dry_run"),
    *("workers", "scheduler", "min_haze", "shard", "seamlines", "save_seamlines", "cloud_mask", "feather"),
    "keep_format",
)


def dehaze_array(
    array: np.ndarray,
    settings: Settings | None = None,
    *,
    valid: np.ndarray | None = None,
    resolution: float | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> np.ndarray:
    """Return a dehazed copy of a (band, row, column) or (row, column) array, with the same shape, dtype and units.

    `valid` is a (row, column) mask that is False at nodata pixels; a masked array's mask is applied too.
    `resolution` is in metres per pixel. `options` are fields of `Settings`, and override `settings`.
    """
    settings = merge_settings(settings, options)
    if settings.find_set_flag(*_FILE_SETTINGS) or settings.output != OutputOptions():
        raise OptionError(
            "An array has no georeference and no format, so file options do not apply; use dehaze_file."
        )
    if resolution is not None and not (isinstance(resolution, Real) and 0 < float(resolution) < np.inf):
        raise OptionError(
            f"resolution={resolution!r} is not a positive number; pass metres per pixel, or None."
        )
    if not (isinstance(array, np.ndarray) and isinstance(valid, np.ndarray | None)):
        raise OptionError("array and valid must be NumPy arrays; convert them with numpy.asarray.")
    if array.ndim == 3 and array.shape[2] == 1:  # (row, column, 1) is a grey image
        return dehaze_array(array[..., 0], settings, valid=valid, resolution=resolution, progress=progress)[
            ..., None
        ]
    source = _create_array_raster(array, valid, settings, resolution)
    bounds = source.profile.bounds
    chunks = list(bounds.split_on_grid(source.profile.region_size))
    result = np.empty_like(array, order="C")
    with open_job(settings, {}, progress) as job:
        dehazer, runner = job.dehazer.select_device(bounds.area, job.runner), job.runner
        dehazer = resolve_exposure(dehazer, [source], runner, resolution)
        dehazed = dehaze_raster(source, chunks, dehazer, resolution, runner).raster
        profile = apply_look(dehazed.profile, dehazed.profile.value_range, dehazer.settings)
        dehazed = replace(dehazed, profile=profile)
        planes = np.ma.getdata(result).reshape(-1, *bounds.shape)

        def correct_chunk(chunk: Rect) -> None:
            planes[:, *chunk.to_slices(bounds)] = dehazed.read(chunk).pixels.transpose(2, 0, 1)

        runner.map("apply", correct_chunk, chunks, bounds.area)
    return (
        np.ma.array(planes.reshape(array.shape), mask=array.mask.copy(), fill_value=array.fill_value)
        if isinstance(array, np.ma.MaskedArray)
        else result
    )


def _create_array_raster(
    array: np.ndarray, valid: np.ndarray | None, settings: Settings, resolution: float | None
) -> ArrayRaster:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uif":
        raise InputError(
            f"An array of shape {array.shape} and dtype {array.dtype} is not an image; "
            "pass numbers as (band, row, column)."
        )
    if array.ndim == 3 and array.shape[2] <= 16 < array.shape[0]:
        raise InputError(
            f"An array of shape {array.shape} seems to have its bands last; pass array.transpose(2, 0, 1)."
        )
    planes = array.reshape(-1, *array.shape[-2:])
    if len(planes) > MAX_BANDS:
        raise InputError(
            f"An array of shape {array.shape} exceeds {MAX_BANDS} bands; pass (band, row, column)."
        )
    if valid is not None and valid.shape != planes.shape[1:]:
        raise InputError(
            f"valid has the shape {valid.shape}; it must have the image's shape, {planes.shape[1:]}."
        )
    bands, dtype = (Band(),) * len(planes), "float32" if array.dtype == np.float16 else array.dtype.name
    selection = select_colour_bands(
        "The array", bands, dtype, settings.bands or ((1, 2, 3) if len(bands) == 4 else None)
    )
    if np.ma.is_masked(planes):
        unmasked = ~np.logical_and.reduce(np.ma.getmaskarray(planes)[list(selection.bands)])
        valid = unmasked if valid is None else unmasked & (valid != 0)
    profile = RasterProfile(
        planes.shape[1], planes.shape[2], dtype, bands, selection.bands, nodata=settings.nodata
    )
    if profile.nodata is not None and not profile.can_represent(profile.nodata):
        raise InputError(f"An array of {dtype} cannot hold {profile.nodata:g}; change nodata.")
    raster = ArrayRaster(profile, np.ma.getdata(planes).transpose(1, 2, 0), valid)
    if np.dtype(dtype).itemsize > 1:
        profile, _ = infer_encoding(
            profile, read_sample(raster), detect_fill=settings.nodata is None, resolution=resolution
        )
    return replace(raster, profile=profile)
