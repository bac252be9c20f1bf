"""Turning a job's inputs, --seamlines and --cloud-mask into the layers of a mosaic."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tsdehaze.core.errors import OptionError
from tsdehaze.core.runner import Runner
from tsdehaze.core.scheduling import schedule_by_size
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.dehaze.correction.protection import open_protection
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.seamlines import open_seamlines
from tsdehaze.raster.geo.global_grid import compute_ground_resolution, to_global_rect
from tsdehaze.raster.geo.vector_file import is_vector_path
from tsdehaze.raster.io.disk_cache import cache_source_on_disk
from tsdehaze.raster.io.memory_cache import cache_in_memory
from tsdehaze.raster.io.source import FileSource, Source, open_source
from tsdehaze.raster.io.vrt_sources import VrtSource
from tsdehaze.raster.mosaic import Mosaic, build_mosaic, find_grid_offset
from tsdehaze.raster.profile import Raster
from tsdehaze.settings.job import Settings

NO_MASK = "none"


def create_layers(source: Source, inputs: Sequence[Sequence[FileSource]], settings: Settings) -> list[Layer]:
    """`source` is the only input, or their mosaic. Each of `inputs` is one file, or the sources of a VRT."""
    parts, grid = [part for group in inputs for part in group], source.profile.georeference
    mosaic = (
        source
        if isinstance(source, Mosaic) and len(parts) == len(inputs)
        else build_mosaic(source.name, parts, grid)
    )
    origin = find_grid_offset(grid, mosaic.profile) or source.profile.bounds  # a VRT may exceed its sources
    masks = settings.cloud_mask or ()
    if len(masks) == len(inputs):  # a VRT's mask applies to all its sources
        masks = tuple(mask for mask, group in zip(masks, inputs, strict=True) for _ in group)
    resolution, layers = compute_ground_resolution(source.profile), []
    for original, sheet, rect, collar, mask_path in zip(
        parts,
        mosaic.sheets,
        mosaic.index.rects,
        mosaic.collars,
        _assign_cloud_masks(parts, masks),
        strict=True,
    ):
        profile, original_resolution = sheet.profile, compute_ground_resolution(original.profile)
        upsampling = original_resolution / resolution if original_resolution and resolution else 1
        layers.append(
            Layer(
                original.name,
                sheet,
                to_global_rect(rect.translate(origin.top, origin.left), source.profile),
                original.list_chunks()
                if sheet is original
                else list(profile.bounds.split_on_grid(profile.region_size)),
                collar,
                open_seamlines(settings.seamlines, profile, sheet) if settings.seamlines else None,
                upsampling=upsampling * (original.upsampling if isinstance(original, VrtSource) else 1),
                cloud_mask=open_protection(mask_path, profile) if mask_path else None,
            )
        )
    return layers


def _assign_cloud_masks(inputs: Sequence[FileSource], masks: Sequence[str]) -> list[Path | str | None]:
    """Masks go to the inputs in order if there is one for each. Otherwise each must have one input's grid and size."""
    if len(masks) == len(inputs):
        return [None if str(mask) == NO_MASK else mask for mask in masks]
    assigned: list[Path | str | None] = [None] * len(inputs)
    for mask in masks:
        profile = (
            None
            if str(mask) == NO_MASK or is_vector_path(mask)
            else open_source(mask, is_imagery=False).profile
        )
        matches = [
            index
            for index, source in enumerate(inputs)
            if profile and find_grid_offset(source.profile.georeference, profile) == source.profile.bounds
        ]
        if len(matches) != 1 or assigned[matches[0]]:
            raise OptionError(
                f"--cloud-mask {mask} does not have the footprint of exactly one input; give --cloud-mask once for "
                f"each of the {len(inputs)} inputs, in their order, with '{NO_MASK}' for an input without a mask."
            )
        assigned[matches[0]] = mask
    return assigned


def cache_layers(layers: Sequence[Layer], work: WorkDirectory, runner: Runner, reserve: int) -> list[Layer]:
    """Keep decoded pixels in memory, or for slow sources in `work`, leaving `reserve` bytes free there."""
    rasters = cache_in_memory([layer.raster for layer in layers], runner)
    layers = [replace(layer, raster=raster) for layer, raster in zip(layers, rasters, strict=True)]
    tasks = [
        (index, layer.raster)
        for index, layer in enumerate(layers)
        if isinstance(layer.raster, FileSource)
        and (layer.raster.has_slow_decoder or layer.raster.has_slow_random_access)
    ]
    areas = [layers[index].rect.area for index, _ in tasks]
    cached = list(layers)
    for (index, _), raster in zip(
        tasks,
        schedule_by_size("read", partial(_cache_layer, work, reserve), tasks, areas, runner),
        strict=True,
    ):
        cached[index] = replace(layers[index], raster=raster)
    return cached


def _cache_layer(work: WorkDirectory, reserve: int, task: tuple[int, FileSource], runner: Runner) -> Raster:
    return cache_source_on_disk(
        task[1], work.create_subdirectory(f"layer{task[0]}"), runner, passes=2, reserve=reserve
    )
