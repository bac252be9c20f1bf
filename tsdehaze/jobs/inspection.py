"""Measuring a raster's haze and reporting how it will be read. Large rasters are sampled."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.rect import Rect
from tsdehaze.core.redaction import redact_path, redact_secrets
from tsdehaze.core.runner import ProgressCallback, Runner, ignore_progress
from tsdehaze.dehaze.dehazer import Dehazer, check_value_range
from tsdehaze.jobs.batch.discovery import list_inputs
from tsdehaze.metrics.no_reference import compute_no_reference_metrics
from tsdehaze.mosaic.composite import CompositeRaster
from tsdehaze.mosaic.joined import dehaze_raster
from tsdehaze.pipeline.context import PathName, convert_path, open_job
from tsdehaze.pipeline.exposure import resolve_exposure
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.pipeline.preflight import check_job_paths
from tsdehaze.pipeline.provenance import create_result_profile, warn_if_dehazed
from tsdehaze.preview.data import PreviewData, collect_preview_data, compute_reduction_factor, convert_to_rgba
from tsdehaze.preview.page import write_page
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.imagery import expand_inputs, list_contents
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.products.band_files import BandFiles, group_band_files
from tsdehaze.raster.products.cloud_mask import mask_opaque_cloud
from tsdehaze.raster.profile import Block, Georeference, RasterProfile
from tsdehaze.raster.resample import compute_reflection_indices
from tsdehaze.settings.job import Settings

FORMAT_VERSION = 1
_MAX_SAMPLE_REGIONS = 16
_METRIC_WINDOW_SIZE = 512


@dataclass(frozen=True)
class Inspection:
    """Band numbers are 1-based. `read_share` is the fraction of the raster from which the haze was measured."""

    input: str
    width: int
    height: int
    band_count: int
    dtype: str
    colour_bands: tuple[int, ...]
    alpha_band: int | None
    nodata: str | None
    range: tuple[float, float]
    crs: str | None
    resolution_m: float | None
    valid_share: float
    read_share: float
    haze: float | None
    metrics: dict[str, float]
    warnings: tuple[str, ...]
    acquisition_count: int | None = None  # None if the raster was only sampled
    product: str | None = None
    exposure: float | None = None  # in stops; the result of exposure="auto"


def list_images(names: Sequence[str]) -> list[str | BandFiles]:
    """Replace each directory of rasters by the inputs that a batch finds in it, and group band files."""
    expanded: list[str] = []
    for name in names:
        paths = [name]
        with suppress(InputError):  # reported when `name` is inspected
            if Path(name).is_dir() and (contents := list_contents(name)) is not None:
                entries = list_inputs(name, Path(os.devnull)).entries
                paths = paths if len(entries) == len(contents) == 1 else [entry.path for entry in entries]
        expanded += paths
    with suppress(InputError):
        return expand_inputs(expanded)
    return list(expanded)


def inspect_file(
    name: PathName | Sequence[PathName],
    settings: Settings | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Inspection:
    """Measure the raster `name`, or the image of several band files. Writes only the `preview`, if set.

    `options` are fields of `Settings`.
    """
    # The statistics stay in this process's memory, so cluster settings do not apply.
    local_options = options | {
        "workers": None,
        "scheduler": None,
        "report": None,
        "save_field": None,
        "save_seamlines": None,
    }
    with open_job(settings, local_options, progress) as job:
        settings, dehazer, runner = job.settings, job.dehazer, job.runner
        if not dehazer.has_field:
            raise OptionError(
                f"{dehazer.model.name} is a pixel model and cannot measure haze; use --model field."
            )
        names = name if isinstance(name, list | tuple) else [name]
        images = group_band_files([convert_path("name", item) for item in names])
        if len(images) != 1:
            raise OptionError(f"name={name!r} is not one raster, or the band files of one image.")
        source = open_input(images[0], settings)
        check_value_range(source.name, source.profile, settings)
        check_job_paths(settings, source.files)
        profile, resolution = source.profile, compute_ground_resolution(source.profile)
        factor = compute_reduction_factor(profile.bounds)
        is_large = profile.bounds.area > _MAX_SAMPLE_REGIONS * profile.region_size**2
        # Without overviews, a decimated read decodes the entire raster.
        decimated = (
            source.read_decimated(factor)
            if not is_large or source.has_overviews or settings.preview
            else None
        )
        chunks = _select_sample_regions(source, decimated, factor) if is_large else source.list_chunks()
        if decimated is None and all(
            source.read(chunk).is_empty for chunk in chunks
        ):  # a sparse raster: locate its valid pixels
            decimated = source.read_decimated(factor)
            chunks = _select_sample_regions(source, decimated, factor)
        dehazer = dehazer.select_device(sum(chunk.area for chunk in chunks), runner)
        if is_large:  # a sample has no closed regions
            dehazer = replace(dehazer, settings=settings.replace_options(seamlines="none"))
        detects_seamlines = dehazer.settings.detects_seamlines
        if profile.product:  # one acquisition
            dehazer = replace(dehazer, settings=settings.replace_options(seamlines="none"))
        dehazer = resolve_exposure(dehazer, [source], runner)
        dehazed, field, haze, acquisition_count = dehaze_raster(
            mask_opaque_cloud(source), chunks, dehazer, resolution, runner
        )
        value_range = dehazed.profile.value_range
        warnings = source.warnings + warn_if_dehazed(source.name, profile)
        profile = create_result_profile(profile, value_range, dehazer, "inspection", haze)
        dehazed = replace(dehazed, profile=profile, source=source)
        blocks = [
            source.read(_get_centre_window(chunk))
            for chunk in chunks[:: -(-len(chunks) // _MAX_SAMPLE_REGIONS)]
        ]
        if settings.preview:
            composite = dehazed if isinstance(dehazed, CompositeRaster) else None
            preview_data = collect_preview_data(dehazed, field, chunks, runner, composite)
            notes = list(warnings)
            if is_large and decimated:
                preview_data = replace(
                    _collect_decimated_preview(decimated, profile, dehazer, runner), crops=preview_data.crops
                )
                notes.append(
                    "The overview and the haze map are estimated at reduced size, so a run will differ."
                )
            write_page(settings.preview, source.name, profile, preview_data, notes)
    sampled_blocks = [decimated] if decimated else blocks
    return Inspection(
        redact_path(source.name),
        profile.width,
        profile.height,
        len(profile.bands),
        profile.dtype,
        tuple(band + 1 for band in profile.colour_bands),
        None if profile.alpha_band is None else profile.alpha_band + 1,
        None if profile.nodata is None else f"{profile.nodata:g}",
        (value_range.black, value_range.white),
        profile.georeference.crs.to_string() if profile.georeference.crs else None,
        resolution and float(f"{resolution:.4g}"),
        round(
            float(np.mean([1 if block.valid is None else block.valid.mean() for block in sampled_blocks])), 4
        ),
        round(sum(chunk.area for chunk in chunks) / profile.bounds.area, 4),
        haze,
        _compute_metrics(blocks, profile),
        tuple(map(redact_secrets, warnings)),
        acquisition_count if detects_seamlines else None,
        profile.product.description if profile.product else None,
        dehazer.settings.exposure if isinstance(dehazer.settings.exposure, int | float) else None,
    )


def _select_sample_regions(source: FileSource, decimated: Block | None, factor: int) -> list[Rect]:
    """Select full-resolution regions, because overviews lose the dark pixels from which haze is estimated."""
    bounds, region_size = source.profile.bounds, source.profile.region_size
    if decimated and decimated.valid is not None and decimated.valid.any():
        positions = np.unique(np.argwhere(decimated.valid) * factor // region_size, axis=0)
    else:
        grid = bounds.scale_down(region_size)
        positions = np.column_stack(
            np.divmod(np.linspace(0, grid.area - 1, min(grid.area, 2**16)).astype(np.int64), grid.width)
        )
    # A golden-ratio sequence is evenly distributed and does not alias with the grid width.
    region_count = 4 if source.has_slow_random_access else _MAX_SAMPLE_REGIONS
    indices = np.unique((np.arange(1, region_count + 1) * 0.6180339887 % 1 * len(positions)).astype(int))
    return [
        Rect.from_size(region_size, region_size, row * region_size, column * region_size).intersect(bounds)
        for row, column in positions[indices].tolist()
    ]


def _get_centre_window(chunk: Rect) -> Rect:
    top, left = (
        (chunk.top + chunk.bottom - _METRIC_WINDOW_SIZE) // 2,
        (chunk.left + chunk.right - _METRIC_WINDOW_SIZE) // 2,
    )
    return Rect.from_size(_METRIC_WINDOW_SIZE, _METRIC_WINDOW_SIZE, top, left).intersect(chunk)


def _compute_metrics(blocks: Sequence[Block], profile: RasterProfile) -> dict[str, float]:
    """Average the no-reference metrics over the fully valid blocks or, if there are none, over filled blocks."""
    usable_blocks = [block for block in blocks if not block.is_empty and min(block.pixels.shape[:2]) >= 3]
    scores = []
    for block in [block for block in usable_blocks if block.valid is None] or usable_blocks:
        pixels = (
            block.pixels if block.valid is None else block.pixels[compute_reflection_indices(block.valid)]
        )
        scores.append(
            compute_no_reference_metrics(convert_to_rgba(Block(pixels), profile)[..., :3].transpose(2, 0, 1))
        )
    return {
        name: round(float(np.mean([score[name] for score in scores])), 3)
        for name in (scores[0] if scores else ())
    }


def _collect_decimated_preview(
    decimated: Block, profile: RasterProfile, dehazer: Dehazer, runner: Runner
) -> PreviewData:
    height, width = decimated.pixels.shape[:2]
    raster = ArrayRaster(
        replace(profile, height=height, width=width, georeference=Georeference()),
        decimated.pixels,
        decimated.valid,
    )
    chunks = [raster.profile.bounds]
    field = dehazer.estimate_haze(
        raster, chunks, None, MemoryArrayStore(), runner, value_range=profile.value_range
    ).field
    return collect_preview_data(
        dehazer.create_dehazed_raster(raster, raster.profile, field), field, chunks, runner
    )
