"""Cutting real pairs from hazy rasters and a clear raster of the same ground."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Progress, ProgressCallback, ignore_progress
from tsdehaze.experiments.image_io import extract_rgb
from tsdehaze.experiments.pair_sets import (
    check_set_paths,
    list_input_files,
    save_pair,
    stage_directory,
    write_set_metadata,
)
from tsdehaze.learn.data.dataset import label_files
from tsdehaze.raster.geo.coordinates import PixelTransformer
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.io.source import FileSource, open_source
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.raster.sampling import read_decimated_values

_MIN_TILE_SIZE = 16
_WHITE_PERCENTILE = 99.9
_MAX_WHITE_RATIO = (
    6  # to the median; brighter values are opaque cloud, which would cost the ground its precision
)


@dataclass(frozen=True)
class DatePairOptions:
    """`value_range` is black and white, in the values of the reference."""

    size: int = 512
    test_share: float = 0.2
    terrain: str = ""
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.value_range and not -math.inf < self.value_range[0] < self.value_range[1] < math.inf:
            raise OptionError(f"--range {self.value_range} must give a black below its white.")


def cut_date_pairs(
    inputs: Sequence[Path],
    reference_path: Path,
    output_directory: Path,
    options: DatePairOptions,
    *,
    overwrite: bool = False,
    progress_callback: ProgressCallback = ignore_progress,
) -> dict[str, int]:
    """Write train/ and test/ on the reference's grid, and return their pair counts.

    test/ gets the last `options.test_share` of the columns that the inputs overlap, so that no ground is in both
    splits.
    """
    paths = [path for path in list_input_files(inputs) if path.resolve() != reference_path.resolve()]
    if not paths:
        raise InputError(f"{reference_path} is the only input; give a hazy raster of the same ground too.")
    check_set_paths([*paths, reference_path], output_directory, overwrite)
    reference, sources = open_source(reference_path), [open_source(path) for path in paths]
    aligned = [_align_raster(path, source, reference) for path, source in zip(paths, sources, strict=True)]
    first_column, end_column = min(rect.left for _, rect in aligned), max(rect.right for _, rect in aligned)
    test_column = end_column - round((end_column - first_column) * options.test_share)
    bounds, resolution = reference.profile.bounds, compute_ground_resolution(reference.profile)
    split_rects = {"train": bounds._replace(right=test_column), "test": bounds._replace(left=test_column)}
    rows: dict[str, list[list[object]]] = {}
    with stage_directory(output_directory) as directory:
        for index, (image, source) in enumerate(zip(label_files(paths), sources, strict=True)):
            progress_callback(Progress("synth", index, len(paths)))
            (raster, overlap), (black, white) = aligned[index], _choose_range(source, reference, options)
            for split, split_rect in split_rects.items():
                for tile in _iter_covering_tiles(overlap.intersect(split_rect), options.size):
                    hazy, clear = raster.read(tile), reference.read(tile)
                    if any(block.valid is not None and not block.valid.all() for block in (hazy, clear)):
                        continue
                    name = f"{image.path.stem}_{tile.top}_{tile.left}.png"
                    sides = (
                        _convert_to_units(extract_rgb(block, profile), profile)
                        for block, profile in ((hazy, source.profile), (clear, reference.profile))
                    )
                    save_pair(directory / split, name, *((side - black) / (white - black) for side in sides))
                    metres, terrain = (
                        f"{resolution:.4g}" if resolution else "",
                        image.terrain or options.terrain,
                    )
                    rows.setdefault(split, []).append(
                        [
                            f"hazy/{name}",
                            image.source,
                            reference_path.stem,
                            terrain,
                            metres,
                            image.haze or "real",
                        ]
                    )
        if not rows:
            raise InputError(
                f"No {options.size} px tile is valid in both {reference_path} and an input; lower --size."
            )
        write_set_metadata(directory, rows, asdict(options))
    progress_callback(Progress("synth", len(paths), len(paths)))
    return {split: len(split_rows) for split, split_rows in rows.items()}


def _align_raster(path: Path, source: FileSource, reference: FileSource) -> tuple[Raster, Rect]:
    """Return `source` on the grid of `reference`, and the rectangle of that grid that it overlaps."""
    profile, target = source.profile, reference.profile
    crs, transform = target.georeference.crs, target.georeference.transform
    if profile.georeference == target.georeference and profile.bounds == target.bounds:
        return source, target.bounds
    if not (crs and transform and compute_ground_resolution(profile)):
        raise InputError(
            f"{path} cannot be aligned with the --reference, because their grids differ and one has no CRS; "
            "assign one, or crop both to the same pixels."
        )
    fractions = np.linspace(0, 1, 17)
    points = np.meshgrid(fractions * profile.width, fractions * profile.height)
    columns, rows = ~transform @ PixelTransformer(profile, crs).to_map(*points)
    is_finite = np.isfinite(columns) & np.isfinite(rows)
    if is_finite.any():
        starts = (math.ceil(values[is_finite].min() - 0.01) for values in (rows, columns))
        ends = (math.floor(values[is_finite].max() + 0.01) for values in (rows, columns))
        overlap = Rect(*starts, *ends).intersect(target.bounds)
        if min(overlap.shape) >= _MIN_TILE_SIZE:
            return WarpedRaster(source, crs, transform, *target.bounds.shape), overlap
    raise InputError(f"{path} does not overlap the --reference; give rasters of the same ground.")


def _convert_to_units(values: np.ndarray, profile: RasterProfile) -> np.ndarray:
    scale, offset = profile.units[profile.colour_bands[0]]
    return values.astype(np.float32) * np.float32(scale) + np.float32(offset)


def _choose_range(source: FileSource, reference: FileSource, options: DatePairOptions) -> tuple[float, float]:
    """Return the black and white of both sides, in physical units if the rasters declare any."""
    profiles = source.profile, reference.profile
    if not options.value_range and any(profile.candidate_ranges for profile in profiles):
        raise InputError(
            f"{source.name} or the --reference has values that suggest an undeclared offset; give --range BLACK,WHITE."
        )
    samples = [
        _convert_to_units(read_decimated_values(raster), raster.profile) for raster in (source, reference)
    ]
    if not all(sample.size for sample in samples):
        raise InputError(f"{source.name} or the --reference has no valid pixels; check their nodata values.")
    medians = [float(np.median(sample)) for sample in samples]
    has_mixed_depths = (profiles[0].dtype == "uint8") != (profiles[1].dtype == "uint8")
    if has_mixed_depths or not medians[1] / 4 <= medians[0] <= 20 * medians[1]:
        raise InputError(
            f"{source.name} ({profiles[0].dtype}, median {medians[0]:g}) and the --reference ({profiles[1].dtype}, "
            f"median {medians[1]:g}) are not in the same units; give two dates of one product."
        )
    if limits := options.value_range or (profiles[1].dtype == "uint8" and (0, profiles[1].limits[1])):
        black, white = _convert_to_units(np.array(limits), reference.profile).tolist()
        return black, white
    highlight = max(float(np.percentile(sample, _WHITE_PERCENTILE)) for sample in samples)
    return 0.0, min(highlight, _MAX_WHITE_RATIO * max(medians)) or 1.0


def _iter_covering_tiles(rect: Rect, size: int) -> Iterator[Rect]:
    """Yield evenly spaced tiles that cover `rect`. They overlap, or are smaller than `size`, to fit it."""
    if min(rect.shape) < _MIN_TILE_SIZE:
        return
    height, width = (min(size, length) for length in rect.shape)
    tops, lefts = (
        np.linspace(start, start + length - extent, math.ceil(length / extent)).round().astype(int).tolist()
        for start, length, extent in ((rect.top, rect.height, height), (rect.left, rect.width, width))
    )
    for top in tops:
        for left in lefts:
            yield Rect.from_size(height, width, top, left)
