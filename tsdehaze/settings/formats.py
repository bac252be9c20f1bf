"""The registry of output formats. It imports neither NumPy nor GDAL, so that `--help` starts quickly."""

from typing import NamedTuple


class FormatSpec(NamedTuple):
    """What callers may know about a format. The module `tsdehaze.outputs.formats.<name>` implements it."""

    name: str
    options: set[str]  # the OutputOptions fields that it accepts, besides those of `COMMON_OPTIONS`
    suffixes: tuple[str, ...] = ()  # of a single-file format, the default first; empty for a directory
    always_merges: bool = False  # if True, --merge only permits replacing imagery from other programs
    replaces_foreign_tiles: bool = False  # if True, --merge composites over tiles from other programs

    @property
    def is_mergeable(self) -> bool:
        return "merge" in self.options


COMMON_OPTIONS = {"format", "overwrite", "rgb8"}  # `rgb8` has no effect on a format that is always 8-bit
_GEOTIFF_OPTIONS = {"co", "dst_crs", "res"}
_WEB_OPTIONS = {"zoom", "tile_format", "tile_size", "quality", "background", "merge"}

# A suffix selects the first format that lists it.
FORMATS = {
    spec.name: spec
    for spec in (
        FormatSpec("cog", _GEOTIFF_OPTIONS, (".tif", ".tiff", ".cog")),
        FormatSpec("gtiff", _GEOTIFF_OPTIONS, (".tif", ".tiff", ".cog")),
        FormatSpec("jpeg", {"dst_crs", "res", "quality"}, (".jpg", ".jpeg")),
        FormatSpec("png", {"dst_crs", "res"}, (".png",)),
        FormatSpec("jp2", {"dst_crs", "res", "quality"}, (".jp2",)),
        FormatSpec("tiles", _GEOTIFF_OPTIONS | {"sheet_size"}),
        FormatSpec(
            "cdb",
            {"zoom", "quality", "background", "selectors", "merge"},
            always_merges=True,
            replaces_foreign_tiles=True,
        ),
        FormatSpec("xyz", _WEB_OPTIONS | {"grid", "base_url", "attribution"}),
        FormatSpec("tms", _WEB_OPTIONS | {"grid"}),
        FormatSpec("mbtiles", _WEB_OPTIONS | {"attribution"}, (".mbtiles",)),
        FormatSpec("gpkg", _WEB_OPTIONS | {"grid"}, (".gpkg",)),
        FormatSpec("msfs", {"merge"}),
        FormatSpec(
            "ortho4xp", {"zoom", "quality", "background", "provider", "merge"}, replaces_foreign_tiles=True
        ),
        FormatSpec("xplane", {"zoom", "tile_size", "merge"}),
        FormatSpec("p3d", {"res", "sheet_size"}),
        FormatSpec("flightgear", {"tile_format", "tile_size", "background", "merge"}),
    )
}


def find_format_by_suffix(suffix: str) -> FormatSpec | None:
    return next((spec for spec in FORMATS.values() if suffix.lower() in spec.suffixes), None)
