"""A Tile Map Service directory: `Z/X/Y` tiles with rows from the south."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from tsdehaze.outputs.codecs.xml_text import create_element, serialise_document
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.tiling.scheme import UPGRADE_REMEDY, Finding, MetadataFiles, TilingScheme

plan = plan_pyramid
# cesium-native resolves `href` against the document. osgEarth uses it as it is, unless it is empty.
_CESIUM_FILE, _OSGEARTH_FILE = "tilemapresource.xml", "tms.xml"
_BOX_KEYS = ("minx", "miny", "maxx", "maxy")


class Scheme(TilingScheme):
    is_south_up = True

    @property
    def metadata_files(self) -> MetadataFiles:
        return {name: partial(self._build_tile_map, name) for name in (_CESIUM_FILE, _OSGEARTH_FILE)}

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        levels = range(manifest.levels[0], manifest.levels[1] + 1)
        for name, consumer in ((_CESIUM_FILE, "Cesium for Unreal"), (_OSGEARTH_FILE, "osgEarth")):
            if not (path / name).exists():
                yield Finding("violation", f"{consumer} needs {name}; {UPGRADE_REMEDY}.")
                continue
            root = ElementTree.parse(path / name).getroot()
            hrefs = {node.get("order"): node.get("href") for node in root.iter("TileSet")}
            if hrefs != {str(level): _format_href(name, level) for level in levels}:
                href = "an empty href" if name == _OSGEARTH_FILE else "its number as href"
                yield Finding(
                    "violation", f"{consumer} needs each level in {name}, with {href}; {UPGRADE_REMEDY}."
                )
            if name == _OSGEARTH_FILE and root.find("DataExtents/DataExtent") is None:
                yield Finding("violation", f"{name} has no DataExtents; {UPGRADE_REMEDY}.")

    def _build_tile_map(self, name: str, manifest: StoreManifest, title: str) -> bytes:
        grid, (coarsest, finest) = self.tile_grid, manifest.levels
        box = dict(zip(_BOX_KEYS, grid.project_bounds(manifest.bounds), strict=True))
        tile_sets = (
            create_element(
                "TileSet",
                href=_format_href(name, level),
                units_per_pixel=grid.get_pixel_height(level),
                order=level,
            )
            for level in range(coarsest, finest + 1)
        )
        size, mime_type = self.tile_size, f"image/{self.tile_format}"
        root = create_element(
            "TileMap",
            create_element("Title", title),
            create_element("Abstract"),
            create_element("SRS", grid.crs.to_string()),
            create_element("BoundingBox", **box),
            create_element("Origin", x=-grid.east, y=-grid.north),
            create_element(
                "TileFormat", width=size, height=size, mime_type=mime_type, extension=self.extension
            ),
            create_element("TileSets", *tile_sets, profile=f"global-{self.grid}"),
            version="1.0.0",
        )
        if name == _OSGEARTH_FILE:
            degrees = dict(zip(_BOX_KEYS, manifest.bounds, strict=True))
            extent = create_element("DataExtent", **degrees, minlevel=coarsest, maxlevel=finest)
            root.append(create_element("DataExtents", extent))
        return serialise_document(root)


def _format_href(name: str, level: int) -> str:
    return "" if name == _OSGEARTH_FILE else str(level)
