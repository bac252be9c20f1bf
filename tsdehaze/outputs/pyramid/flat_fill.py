"""Refusing a job that would turn much of the terrain grey, before any tile is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from tsdehaze.core.errors import OptionError
from tsdehaze.core.runner import Runner
from tsdehaze.outputs import images
from tsdehaze.outputs.codecs.tiles import may_have_alpha
from tsdehaze.outputs.pyramid.renderer import METATILE_SIZE
from tsdehaze.outputs.tiling.grids import Tile, TileReader
from tsdehaze.outputs.tiling.scheme import TilingScheme
from tsdehaze.raster.geo.coordinates import PixelTransformer, apply_affine
from tsdehaze.raster.geo.warp import WarpedRaster
from tsdehaze.raster.profile import Raster, RasterProfile

MAX_FLAT_FRACTION = 0.25
_LATTICE_SIZE = 64  # coverage is an array of this side length for each tile, from 0 to 1
_COARSE_LATTICE_SIZE = 8  # enough to tell that a tile lies within the footprint
_MAX_FOOTPRINT_TILES = 256
_SAMPLE_PIXELS, _MIN_SAMPLE_TILES = 2**25, 16
_MAX_SAMPLE_FRACTION = 0.15  # a sample with more flat fill is not trusted to be under the limit

type CoverageFunction = Callable[[Tile], np.ndarray]


@dataclass(frozen=True)
class FlatFillCheck:
    """Measures the fraction of the finest level that neither the raster nor the store's `readers` cover."""

    path: Path
    scheme: TilingScheme
    boxes: np.ndarray
    levels: tuple[int, int]
    readers: tuple[TileReader, ...]

    def check_footprint(self, profile: RasterProfile) -> None:
        """Check from the raster's outline alone. A job of many tiles is left to `check_pixels`."""
        if self.count_tiles() > _MAX_FOOTPRINT_TILES:
            return
        tiles = self.scheme.tile_grid.list_tiles(self.boxes, self.levels[1])
        compute_coverage = partial(self._compute_footprint_coverage, profile)
        fraction = self._measure_fraction(tiles, compute_coverage, Runner())
        if fraction is None:  # the raster lies between the lattice's points
            fraction = float(np.mean([1 - self._compute_stored_coverage(tile).mean() for tile in tiles]))
        self._check_fraction(fraction)

    def check_pixels(self, source: Raster, runner: Runner) -> None:
        """Check from the valid pixels of `source`: in a sample of tiles and, if that is near the limit, in all."""
        if not source.profile.supports_nodata and self.count_tiles() <= _MAX_FOOTPRINT_TILES:
            return
        tiles = self.scheme.tile_grid.list_tiles(self.boxes, self.levels[1])
        compute_coverage = (
            partial(self._compute_pixel_coverage, source)
            if source.profile.supports_nodata
            else partial(self._compute_footprint_coverage, source.profile)
        )
        sample_size = max(_SAMPLE_PIXELS // self.scheme.tile_size**2, _MIN_SAMPLE_TILES)
        if len(tiles) > sample_size:
            sample = [
                tiles[index] for index in np.random.default_rng(0).choice(len(tiles), sample_size, False)
            ]
            fraction = self._measure_fraction(sorted(sample), compute_coverage, runner)
            if fraction is not None and fraction <= _MAX_SAMPLE_FRACTION:
                return
        self._check_fraction(self._measure_fraction(tiles, compute_coverage, runner) or 0)

    def count_tiles(self) -> int:
        return sum(rect.area for rect in self.scheme.tile_grid.find_tile_ranges(self.boxes, self.levels[1]))

    def _check_fraction(self, fraction: float) -> None:
        if fraction > MAX_FLAT_FRACTION + 1e-3:
            alternative = ", or use --tile-format png or webp" if self.scheme.supports_alpha else ""
            raise OptionError(
                f"{fraction:.0%} of the finest level of {self.path} would be flat grey, because its tiles have no "
                "alpha and the input covers only part of them; give --background a raster of the surroundings "
                f"or a colour{alternative}."
            )

    def _measure_fraction(
        self, tiles: Sequence[Tile], compute_coverage: CoverageFunction, runner: Runner
    ) -> float | None:
        """Return None if the raster covers none of `tiles`."""
        results = runner.map("fill", partial(self._measure_tile, compute_coverage), tiles)
        fractions = [fraction for fraction in results if fraction is not None]
        return sum(fractions) / len(fractions) if fractions else None

    def _measure_tile(self, compute_coverage: CoverageFunction, tile: Tile) -> float | None:
        """Return the tile's fraction of flat fill, or None if it is not written."""
        uncovered = 1 - compute_coverage(tile)
        if uncovered.min() == 1:
            return None
        return float((uncovered * (1 - self._compute_stored_coverage(tile))).mean()) if uncovered.any() else 0

    def _compute_footprint_coverage(self, profile: RasterProfile, tile: Tile) -> np.ndarray:
        grid = self.scheme.tile_grid
        transformer = PixelTransformer(profile, grid.crs)

        def sample_lattice(size: int) -> np.ndarray:
            rows, columns = (np.linspace(0.5, length - 0.5, size) for length in grid.get_tile_shape(tile))
            columns, rows = transformer.to_pixels(
                *apply_affine(grid.get_transform(tile), *np.meshgrid(columns, rows))
            )
            return (columns >= 0) & (columns <= profile.width) & (rows >= 0) & (rows <= profile.height)

        if sample_lattice(_COARSE_LATTICE_SIZE).all():
            return np.ones((_LATTICE_SIZE, _LATTICE_SIZE), np.float32)
        return sample_lattice(_LATTICE_SIZE).astype(np.float32)

    def _compute_pixel_coverage(self, source: Raster, tile: Tile) -> np.ndarray:
        grid = self.scheme.tile_grid
        rect = grid.get_pixel_rect(tile)
        warped = WarpedRaster(source, *grid.get_global_grid(tile.level, grid.get_zone(tile)))
        alpha = np.zeros(rect.shape, np.uint8)
        for chunk in rect.split_on_grid(METATILE_SIZE):
            if (image := images.block_to_image(warped.read(chunk))) is not None:
                alpha[chunk.to_slices(rect)] = 255 if images.is_opaque(image) else image[..., 3]
        return _resize_alpha(alpha)

    def _compute_stored_coverage(self, tile: Tile) -> np.ndarray:
        coverage = np.zeros((_LATTICE_SIZE, _LATTICE_SIZE), np.float32)
        for read_tile in self.readers:
            coverage += (1 - coverage) * self._read_coverage(read_tile, tile)
        return coverage

    def _read_coverage(self, read_tile: TileReader, tile: Tile) -> np.ndarray | float:
        """Return the coverage of the tile's area in its nearest stored ancestor.

        A tile that is stored counts as covered: a merge can only reduce its fill.
        """
        ancestor = tile
        while (data := read_tile(ancestor)) is None:
            if ancestor.level <= self.levels[0]:
                return 0
            ancestor = ancestor.parent
        try:
            image = (
                self.scheme.decode_tile(data, ancestor) if ancestor != tile and may_have_alpha(data) else None
            )
        except ValueError:  # the renderer reports it, with the tile's path
            return 1
        if image is None or images.is_opaque(image):
            return 1
        grid = self.scheme.tile_grid
        rect = grid.get_pixel_rect(tile).scale_down(1 << tile.level - ancestor.level)
        return _resize_alpha(image[rect.to_slices(grid.get_pixel_rect(ancestor))][..., 3])


def _resize_alpha(alpha: np.ndarray) -> np.ndarray:
    size = _LATTICE_SIZE, _LATTICE_SIZE
    return cv2.resize(alpha.astype(np.float32), size, interpolation=cv2.INTER_AREA) / 255
