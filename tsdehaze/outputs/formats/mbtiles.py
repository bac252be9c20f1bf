"""A tile pyramid in an MBTiles file."""

import html
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from tsdehaze.outputs.images import add_alpha
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.database import (
    DatabaseScheme,
    DatabaseStore,
    StoreConnection,
    execute_with_retry,
    open_database,
    select_tile,
    upsert_rows,
)
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.tiling.grids import Tile
from tsdehaze.outputs.tiling.scheme import UPGRADE_REMEDY, Finding
from tsdehaze.raster.geo.coordinates import apply_affine, transform_points
from tsdehaze.raster.geo.footprint import WGS84

plan = partial(plan_pyramid, store_type=DatabaseStore)

_SCHEMA = """
CREATE TABLE metadata (name TEXT, value TEXT);
CREATE UNIQUE INDEX name ON metadata (name);
CREATE TABLE tiles (zoom_level INTEGER, tile_column INTEGER, tile_row INTEGER, tile_data BLOB);
CREATE UNIQUE INDEX tile_index ON tiles (zoom_level, tile_column, tile_row)
"""


class Scheme(DatabaseScheme):
    is_south_up = True
    application_id = 0x4D504258
    schema = _SCHEMA
    tile_table = "tiles"
    manifest_query = "SELECT value FROM metadata WHERE name = 'tsdehaze'"

    def write_metadata(self, database: StoreConnection, manifest: StoreManifest, title: str) -> None:
        edges = np.array(self.tile_grid.snap_bounds(manifest.bounds, manifest.levels[1]))
        x, y = transform_points(self.tile_grid.crs.wkt, WGS84.wkt, edges[0::2], edges[1::2])
        (west, east), (south, north) = x.clip(-180, 180), y
        centre = self._choose_centre(database, ((west + east) / 2, (south + north) / 2), manifest.levels[1])
        metadata = {
            "name": title,
            "format": self.extension,
            "type": "overlay" if self.has_alpha else "baselayer",
            "bounds": f"{west},{south},{east},{north}",
            "center": f"{np.clip(centre[0], west, east)},{np.clip(centre[1], south, north)},{manifest.levels[1]}",
            "minzoom": manifest.levels[0],
            "maxzoom": manifest.levels[1],
            "tsdehaze": manifest.to_json(),
        }
        if "attribution" in manifest.options:  # an HTML string, by the specification
            metadata["attribution"] = html.escape(manifest.options["attribution"], quote=False)
        upsert_rows(database, "metadata", *metadata.items())

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        with open_database(path) as database:
            metadata = dict(execute_with_retry(database, "SELECT name, value FROM metadata"))
            for key in sorted({"name", "format"} - metadata.keys()):
                yield Finding("violation", f"The metadata lacks `{key}`; {UPGRADE_REMEDY}.")
            if "center" in metadata:
                longitude, latitude, level = map(float, metadata["center"].split(","))
                if not self._has_tile_at(database, longitude, latitude, int(level)):
                    yield Finding(
                        "violation", f"There is no tile at the metadata's `center`; {UPGRADE_REMEDY}."
                    )

    def _choose_centre(
        self, database: StoreConnection, point: tuple[float, float], level: int
    ) -> tuple[float, float]:
        """Return `point` if it has a tile, or else a visible pixel of the median tile of the median column."""
        if self._has_tile_at(database, *point, level):
            return point
        key: list[int] = [level]
        for column_name, condition in (("tile_column", ""), ("tile_row", "AND tile_column = ?2")):
            source = f"FROM tiles WHERE zoom_level = ?1 {condition}"
            query = f"SELECT {column_name} {source} ORDER BY 1 LIMIT 1 OFFSET (SELECT count(*) / 2 {source})"
            if (row := database.execute(query, key).fetchone()) is None:
                return point
            key += row
        tile = Tile(level, self._convert_row(level, key[2]), key[1])
        pixel = np.full(2, self.tile_size / 2)
        with suppress(ValueError):  # a damaged or wholly transparent tile
            image = self.decode_tile(select_tile(database, self, tile) or b"", tile)
            visible = np.argwhere(add_alpha(image)[..., 3]) + 0.5
            pixel = visible[np.abs(visible - pixel).sum(axis=1).argmin()]
        x, y = apply_affine(self.tile_grid.get_transform(tile), pixel[1:], pixel[:1])
        longitudes, latitudes = transform_points(self.tile_grid.crs.wkt, WGS84.wkt, x, y)
        return longitudes[0], latitudes[0]

    def _has_tile_at(self, database: StoreConnection, longitude: float, latitude: float, level: int) -> bool:
        box = np.array([[longitude, latitude] * 2]) + np.array([-1, -1, 1, 1]) * 1e-3 / 2**level
        tiles = self.tile_grid.list_tiles(self.tile_grid.project_boxes(box), level)
        return any(select_tile(database, self, tile) for tile in tiles)
