"""Writing tiles under the names, and in the codecs, of those of an input tile directory."""

import filecmp
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
from affine import Affine

from tsdehaze.core.files import replace_atomically, translate_os_errors, write_atomically
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner
from tsdehaze.outputs.codecs.tiles import encode_image, encode_jp2
from tsdehaze.outputs.images import Image, add_alpha, downsample_image, is_opaque
from tsdehaze.outputs.tile_copy import MAX_COPIED_DIFFERENCE
from tsdehaze.raster.profile import Raster
from tsdehaze.raster.tiles.decoding import read_tile_image
from tsdehaze.raster.tiles.layouts import TileFile, get_parent_tile
from tsdehaze.raster.tiles.source import TileSource
from tsdehaze.raster.tiles.tile_set import TileSet

_TILE_FORMATS = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png", ".webp": "webp", ".jp2": "jp2"}
_DEFAULT_QUALITY = 90


@dataclass(frozen=True)
class TileMirror:
    """Maps the files under `source_directory` to `output_directory`. `tile_set` is needed only for its grid."""

    source_directory: Path
    output_directory: Path
    tile_set: TileSet
    quality: int | None

    def get_output_path(self, path: str) -> Path:
        return self.output_directory / Path(path).relative_to(self.source_directory)

    def write_tiles(
        self, source: TileSource, tiles: Sequence[TileFile], original: Raster, dehazed: Raster, runner: Runner
    ) -> int:
        """Write `tiles`, which are of one level and make up `source`. Return how many were copied."""
        copies = defaultdict(list)
        for tile in tiles:
            copies[tile.key].append(tile)
        tasks = [
            (
                chunk,
                [
                    (source.index.rects[index], copies[source.tiles[index].key])
                    for index in source.index.find_intersecting(chunk)
                ],
            )
            for chunk in source.list_chunks()
        ]
        area = sum(chunk.area for chunk, _ in tasks)
        return sum(runner.map("tiles", partial(self._write_chunk, original, dehazed), tasks, area))

    def write_overviews(
        self, tiles: Sequence[TileFile], finer_tiles: Sequence[TileFile], is_written: bool, runner: Runner
    ) -> None:
        """Update `tiles` from the written `finer_tiles`. With `is_written`, from their own outputs elsewhere."""
        children = defaultdict(list)
        for tile in finer_tiles:
            children[get_parent_tile(tile).key].append(tile)
        tasks = [(tile, children[tile.key]) for tile in tiles]
        runner.map(f"level {tiles[0].level}", partial(self._write_overview, is_written), tasks)

    def copy_file(self, path: str) -> None:
        with replace_atomically(self._create_parent(path)) as partial_path:
            shutil.copyfile(path, partial_path)

    def _write_chunk(
        self, original: Raster, dehazed: Raster, task: tuple[Rect, Sequence[tuple[Rect, Sequence[TileFile]]]]
    ) -> int:
        (chunk, placements), copied_count = task, 0
        before, after = original.read(chunk).pixels, dehazed.read(chunk).pixels
        for rect, copies in placements:
            index = rect.to_slices(chunk)
            difference = cv2.norm(before[index], after[index], cv2.NORM_INF)
            for tile in copies:
                is_lossy = _get_tile_format(tile) in ("jpeg", "webp")
                if difference <= (MAX_COPIED_DIFFERENCE if is_lossy else 0):
                    self.copy_file(tile.path)
                    copied_count += 1
                else:
                    self._write_image(tile, after[index].copy())
        return copied_count

    def _write_overview(self, is_written: bool, task: tuple[TileFile, Sequence[TileFile]]) -> None:
        tile, children = task
        if all(
            filecmp.cmp(child.path, self.get_output_path(child.path), shallow=False) for child in children
        ):
            if not is_written:
                self.copy_file(tile.path)
            return
        image = self._read_image(tile, is_output=is_written).copy()
        for child in children:
            reduced = add_alpha(downsample_image(self._read_image(child, is_output=True)))
            size = len(reduced)
            row, column = (child.row % 2, child.column // child.span % 2) if child.level > 0 else (0, 0)
            target = image[row * size : (row + 1) * size, column * size : (column + 1) * size, :3]
            is_visible = reduced[..., 3] > 0
            target[is_visible] = reduced[..., :3][is_visible]
        self._write_image(tile, image)

    def _read_image(self, tile: TileFile, *, is_output: bool) -> Image:
        size = self.tile_set.tile_size >> max(-tile.level, 0)
        return read_tile_image(str(self.get_output_path(tile.path)) if is_output else tile.path, (size, size))

    def _write_image(self, tile: TileFile, image: Image) -> None:
        tile_format = _get_tile_format(tile)
        if not is_opaque(image) and image[..., 3].min() == 255:
            image = cv2.cvtColor(image, cv2.COLOR_RGBA2RGB)
        if tile_format == "jp2":
            rect = self.tile_set.get_pixel_rect(tile, tile.level, tile.span)
            transform = self.tile_set.get_transform(tile.level, tile.span) @ Affine.translation(
                rect.left, rect.top
            )
            data = encode_jp2(image, self.quality or 100, transform)
        else:
            data = encode_image(image, tile_format, self.quality or _DEFAULT_QUALITY)
        write_atomically(self._create_parent(tile.path), data)

    def _create_parent(self, path: str) -> Path:
        """Return the output path of `path`, after creating its directory."""
        output_path = self.get_output_path(path)
        with translate_os_errors(output_path):
            output_path.parent.mkdir(parents=True, exist_ok=True)
        return output_path


def _get_tile_format(tile: TileFile) -> str:
    return _TILE_FORMATS[Path(tile.path).suffix.lower()]
