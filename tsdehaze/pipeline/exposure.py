"""`--exposure auto`: one exposure for a job, from dehazed samples of its inputs."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tsdehaze.core.array_store import MemoryArrayStore
from tsdehaze.core.rect import Rect
from tsdehaze.core.redaction import get_redacting_logger
from tsdehaze.core.runner import Runner
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.pipeline.look import apply_look
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.grade import LUMA_WEIGHTS, Grade
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.memory import ArrayRaster
from tsdehaze.raster.products.cloud_mask import mask_opaque_cloud
from tsdehaze.raster.profile import Block, Georeference, Raster, RasterProfile
from tsdehaze.raster.rgb8 import Rgb8Raster
from tsdehaze.raster.sampling import fit_value_range, select_valid_values
from tsdehaze.raster.value_range import ValueRange

MAX_SAMPLE_COUNT = 8
_SAMPLE_SIZE, _MAX_SINGLE_SAMPLE_AREA, _PIXEL_STEP = 1024, 2048**2, 8
_MIN_TARGET_LUMA, _MAX_TARGET_LUMA = 85, 110
_MAX_CENTISTOPS = 200

log = get_redacting_logger(__name__)


def resolve_exposure(
    dehazer: Dehazer, sources: Sequence[Raster], runner: Runner, resolution: float | None = None
) -> Dehazer:
    """Return `dehazer` with a number in place of the exposure "auto". `resolution` is for `sources` without a CRS."""
    if dehazer.settings.exposure != "auto":
        return dehazer
    return set_exposure(dehazer, estimate_exposure(dehazer, sources, runner, resolution))


def set_exposure(dehazer: Dehazer, exposure: float) -> Dehazer:
    log.info("The automatic exposure is %+.2f EV.", exposure)
    return replace(dehazer, settings=replace(dehazer.settings, exposure=exposure))


def estimate_exposure(
    dehazer: Dehazer, sources: Sequence[Raster], runner: Runner, resolution: float | None = None
) -> float:
    """Return the exposure that brings the dehazed median luma to the input's, clamped to a natural interval."""
    windows = [(source, window) for source in sources for window in _list_windows(source)]
    # A golden-ratio sequence does not alias with the number of windows in a row.
    order = np.argsort(np.arange(len(windows)) * 0.6180339887 % 1)
    samples = list(_read_samples((windows[index] for index in order), resolution))
    if not samples:
        return 0.0
    first = samples[0][0].profile
    value_range = dehazer.get_known_value_range(first) or fit_value_range(
        np.concatenate([_sample_colours(sample.read(sample.profile.bounds), first) for sample, _ in samples]),
        first,
    )
    profile = replace(apply_look(first, value_range, dehazer.settings), grade=None)
    # Masks refer to the positions of the inputs, which the samples do not have.
    dehazer = replace(dehazer, settings=replace(dehazer.settings, protect=None))
    pairs = runner.map("exposure", partial(_dehaze_sample, dehazer, value_range), samples)
    hazy, clear = (np.concatenate(colours)[None, :: len(pairs)] for colours in zip(*pairs, strict=True))
    target = np.clip(_compute_median_luma(hazy, profile, 0), _MIN_TARGET_LUMA, _MAX_TARGET_LUMA)

    def compute_error(centistops: int) -> float:
        return _compute_median_luma(clear, profile, centistops / 100) - target

    return bisect_left(range(_MAX_CENTISTOPS), 0.0, key=compute_error) / 100


def _list_windows(source: Raster) -> list[Rect]:
    bounds = source.profile.bounds
    if bounds.area <= _MAX_SINGLE_SAMPLE_AREA:
        return [bounds]
    chunks = source.list_chunks() if isinstance(source, FileSource) else [bounds]
    tiles = {tile for chunk in chunks for tile in chunk.iter_grid_tiles(_SAMPLE_SIZE)}
    return [tile.intersect(bounds) for tile in sorted(tiles)]


def _read_samples(
    windows: Iterable[tuple[Raster, Rect]], resolution: float | None
) -> Iterator[tuple[ArrayRaster, float | None]]:
    """Yield up to `MAX_SAMPLE_COUNT` windows that have valid pixels, each with its ground resolution."""
    count = 0
    for source, window in windows:
        block = mask_opaque_cloud(source).read(window)
        if not block.get_view((slice(None, None, _PIXEL_STEP),) * 2).is_empty:
            profile = replace(source.profile, height=window.height, width=window.width)
            yield (
                ArrayRaster(replace(profile, georeference=Georeference()), *block),
                compute_ground_resolution(source.profile) or resolution,
            )
            if (count := count + 1) == MAX_SAMPLE_COUNT:
                return


def _sample_colours(block: Block, profile: RasterProfile) -> np.ndarray:
    return select_valid_values(block.get_view((slice(None, None, _PIXEL_STEP),) * 2))[:, profile.colour_bands]


def _dehaze_sample(
    dehazer: Dehazer, value_range: ValueRange, sample: tuple[ArrayRaster, float | None]
) -> tuple[np.ndarray, np.ndarray]:
    """Return (pixel, colour band) values before and after dehazing."""
    raster, resolution = sample
    profile, bounds = replace(raster.profile, value_range=value_range), raster.profile.bounds
    estimate = dehazer.estimate_haze(
        raster, [bounds], resolution, MemoryArrayStore(), Runner(), value_range=value_range
    )
    dehazed = dehazer.create_dehazed_raster(raster, profile, estimate.field)
    return _sample_colours(raster.read(bounds), profile), _sample_colours(dehazed.read(bounds), profile)


def _compute_median_luma(colours: np.ndarray, profile: RasterProfile, exposure: float) -> float:
    """`colours` is (1, pixel, colour band). Black and white collars are excluded."""
    graded = Grade(exposure).apply_to(colours.astype(np.float32), profile.value_range, profile.display_curve)
    band_count = colours.shape[2]
    profile = RasterProfile(
        1,
        colours.shape[1],
        "float32",
        profile.bands[:band_count],
        tuple(range(band_count)),
        value_range=profile.value_range,
        display_curve=profile.display_curve,
    )
    luma = Rgb8Raster(ArrayRaster(profile, graded)).read(profile.bounds).pixels[0, :, :3] @ LUMA_WEIGHTS
    imagery = luma[(luma > 1) & (luma < 254)]
    return float(np.median(imagery)) if imagery.size else _MIN_TARGET_LUMA
