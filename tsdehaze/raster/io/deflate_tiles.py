"""A fast path for 8-bit DEFLATE-tiled GeoTIFFs that bypasses the copies of GDAL's block cache."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from rasterio.io import DatasetReader

from tsdehaze.core.rect import Rect
from tsdehaze.raster.profile import Block


class TileLayout(NamedTuple):
    height: int
    width: int
    band_count: int
    predictor: int


@runtime_checkable
class DeflateTileSource(Protocol):
    def read_stored_tiles(self, rect: Rect, layout: TileLayout) -> dict[Rect, bytes]:
        """Return the compressed tiles in `rect`, or none if the raster is not stored with `layout`."""


@runtime_checkable
class DeflateTileView(Protocol):
    def read_with_tiles(self, rect: Rect, layout: TileLayout) -> tuple[Block, dict[Rect, bytes]]:
        """Return the block, and those compressed tiles of the source that still hold its pixels."""


def find_tile_layout(dataset: DatasetReader) -> TileLayout | None:
    """Return None unless `dataset` has 8-bit DEFLATE tiles that hold its values as GDAL reads them."""
    structure = dataset.tags(ns="IMAGE_STRUCTURE") if dataset.driver == "GTiff" else {}
    height, width = dataset.block_shapes[0]
    if (
        structure.get("COMPRESSION") != "DEFLATE"
        or (structure.get("INTERLEAVE") != "PIXEL" and dataset.count > 1)
        or dataset.dtypes[0] != "uint8"
        or "SOURCE_COLOR_SPACE" in structure
        or dataset.tags(1, "IMAGE_STRUCTURE")
        or width >= dataset.width  # strips, whose last one is short
    ):
        return None
    return TileLayout(height, width, dataset.count, int(structure.get("PREDICTOR", 1)))


def iter_compressed_tiles(
    dataset: DatasetReader, rect: Rect, layout: TileLayout
) -> Iterator[tuple[Rect, bytes]]:
    """Yield each tile that intersects `rect`. Its data is empty if it is sparse or implausibly large."""
    max_size = 2 * layout.height * layout.width * layout.band_count + 1024
    with Path(dataset.name).open("rb", buffering=0) as file:
        for tile in rect.iter_grid_tiles(layout.height, layout.width):
            position = f"{tile.left // layout.width}_{tile.top // layout.height}"
            offset, size = (
                int(dataset.get_tag_item(f"BLOCK_{key}_{position}", "TIFF", 1) or 0)
                for key in ("OFFSET", "SIZE")
            )
            file.seek(offset)
            yield tile, file.read(size) if offset and size <= max_size else b""


def read_deflate_tiles(dataset: DatasetReader, rect: Rect, pixels: np.ndarray) -> bool:
    """Fill (row, column, band) `pixels`. Return False if the file is unsupported or damaged, to fall back to GDAL."""
    layout = find_tile_layout(dataset)
    # For less than a tile, GDAL's cache saves decoding it again.
    if not layout or layout.height * layout.width > rect.area:
        return False
    from imagecodecs import DeflateError, deflate_decode, delta_decode

    decoded = np.empty(layout[:3], np.uint8)
    try:
        for tile, data in iter_compressed_tiles(dataset, rect, layout):
            if not data or len(deflate_decode(data, out=decoded.reshape(-1))) != decoded.size:
                return False
            intersection = tile.intersect(rect)
            target = pixels[intersection.to_slices(rect)]
            if layout.predictor != 2:
                target[:] = decoded[intersection.to_slices(tile)]
            elif intersection == tile:
                delta_decode(decoded, axis=1, out=target)
            else:
                target[:] = delta_decode(decoded, axis=1)[intersection.to_slices(tile)]
    except (OSError, ValueError, DeflateError):
        return False
    return True
