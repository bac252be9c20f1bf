"""A tile pyramid in an OGC GeoPackage 1.2."""

from functools import partial
from sqlite3 import Connection

from rasterio.crs import CRS

from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.database import DatabaseScheme, DatabaseStore, upsert_rows
from tsdehaze.outputs.storage.manifest import StoreManifest

plan = partial(plan_pyramid, store_type=DatabaseStore)

_TIMESTAMP = "2000-01-01T00:00:00.000Z"  # constant, so that the file is reproducible
_SCHEMA = f"""
CREATE TABLE gpkg_spatial_ref_sys (
    srs_name TEXT NOT NULL, srs_id INTEGER NOT NULL PRIMARY KEY, organization TEXT NOT NULL,
    organization_coordsys_id INTEGER NOT NULL, definition TEXT NOT NULL, description TEXT);
CREATE TABLE gpkg_contents (
    table_name TEXT NOT NULL PRIMARY KEY, data_type TEXT NOT NULL, identifier TEXT UNIQUE,
    description TEXT DEFAULT '',
    last_change DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ','now')),
    min_x DOUBLE, min_y DOUBLE, max_x DOUBLE, max_y DOUBLE,
    srs_id INTEGER REFERENCES gpkg_spatial_ref_sys (srs_id));
CREATE TABLE gpkg_tile_matrix_set (
    table_name TEXT NOT NULL PRIMARY KEY REFERENCES gpkg_contents (table_name),
    srs_id INTEGER NOT NULL REFERENCES gpkg_spatial_ref_sys (srs_id),
    min_x DOUBLE NOT NULL, min_y DOUBLE NOT NULL, max_x DOUBLE NOT NULL, max_y DOUBLE NOT NULL);
CREATE TABLE gpkg_tile_matrix (
    table_name TEXT NOT NULL REFERENCES gpkg_contents (table_name), zoom_level INTEGER NOT NULL,
    matrix_width INTEGER NOT NULL, matrix_height INTEGER NOT NULL, tile_width INTEGER NOT NULL,
    tile_height INTEGER NOT NULL, pixel_x_size DOUBLE NOT NULL, pixel_y_size DOUBLE NOT NULL,
    PRIMARY KEY (table_name, zoom_level));
CREATE TABLE gpkg_extensions (
    table_name TEXT, column_name TEXT, extension_name TEXT NOT NULL, definition TEXT NOT NULL,
    scope TEXT NOT NULL, UNIQUE (table_name, column_name, extension_name));
CREATE TABLE gpkg_metadata (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, md_scope TEXT NOT NULL DEFAULT 'dataset',
    md_standard_uri TEXT NOT NULL, mime_type TEXT NOT NULL DEFAULT 'text/xml',
    metadata TEXT NOT NULL DEFAULT '');
CREATE TABLE gpkg_metadata_reference (
    reference_scope TEXT NOT NULL, table_name TEXT, column_name TEXT, row_id_value INTEGER,
    timestamp DATETIME NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ','now')),
    md_file_id INTEGER NOT NULL REFERENCES gpkg_metadata (id),
    md_parent_id INTEGER REFERENCES gpkg_metadata (id));
CREATE TABLE imagery (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, zoom_level INTEGER NOT NULL, tile_column INTEGER NOT NULL,
    tile_row INTEGER NOT NULL, tile_data BLOB NOT NULL, UNIQUE (zoom_level, tile_column, tile_row));
INSERT INTO gpkg_spatial_ref_sys VALUES
    ('Undefined Cartesian', -1, 'NONE', -1, 'undefined', NULL),
    ('Undefined geographic', 0, 'NONE', 0, 'undefined', NULL);
INSERT INTO gpkg_extensions VALUES
    ('gpkg_metadata', NULL, 'gpkg_metadata', 'http://www.geopackage.org/spec/#extension_metadata',
     'read-write'),
    ('gpkg_metadata_reference', NULL, 'gpkg_metadata', 'http://www.geopackage.org/spec/#extension_metadata',
     'read-write');
INSERT INTO gpkg_metadata_reference (reference_scope, table_name, md_file_id, timestamp)
    VALUES ('table', 'imagery', 1, '{_TIMESTAMP}')
"""
_MANIFEST_URI = "urn:tsdehaze:store"
_WEBP_EXTENSION = (
    "imagery",
    "tile_data",
    "gpkg_webp",
    "http://www.geopackage.org/spec/#extension_tiles_webp",
    "read-write",
)


class Scheme(DatabaseScheme):
    allows_png_fallback = True
    application_id = 0x47504B47
    user_version = 10200
    schema = _SCHEMA
    tile_table = "imagery"
    manifest_query = f"SELECT metadata FROM gpkg_metadata WHERE md_standard_uri = '{_MANIFEST_URI}'"

    def write_metadata(self, database: Connection, manifest: StoreManifest, title: str) -> None:
        grid, size, (coarsest, finest) = self.tile_grid, self.tile_size, manifest.levels
        epsg_code, upsert = grid.crs.to_epsg(), partial(upsert_rows, database)
        for code in {4326, epsg_code}:
            upsert(
                "gpkg_spatial_ref_sys",
                (f"EPSG:{code}", code, "EPSG", code, CRS.from_epsg(code).to_wkt(), None),
            )
        contents = "gpkg_contents (table_name, data_type, identifier, last_change, min_x, min_y, max_x, max_y, srs_id)"
        upsert(
            contents,
            ("imagery", "tiles", title, _TIMESTAMP, *grid.snap_bounds(manifest.bounds, finest), epsg_code),
        )
        upsert("gpkg_tile_matrix_set", ("imagery", epsg_code, -grid.east, -grid.north, grid.east, grid.north))
        for level in range(coarsest, finest + 1):
            (rows, columns), pixel_size = (
                grid.get_extent(level, grid.zones[0]).shape,
                grid.get_pixel_height(level),
            )
            upsert("gpkg_tile_matrix", ("imagery", level, columns, rows, size, size, pixel_size, pixel_size))
        if self.tile_format == "webp":
            upsert("gpkg_extensions", _WEBP_EXTENSION)
        upsert("gpkg_metadata", (1, "dataset", _MANIFEST_URI, "application/json", manifest.to_json()))
