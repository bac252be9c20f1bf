"""A directory of `Z/X/Y` tiles with rows from the north, described by TileJSON."""

import html
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from tsdehaze.core.errors import OptionError
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.tiling.scheme import UPGRADE_REMEDY, Finding, MetadataFiles, TilingScheme
from tsdehaze.raster.geo.footprint import Footprint
from tsdehaze.settings.output import OutputOptions

plan = plan_pyramid


class Scheme(TilingScheme):
    @classmethod
    def from_options(cls, name: str, options: OutputOptions, path: Path, footprint: Footprint) -> Self:
        if options.grid == "geodetic" and (options.base_url or options.attribution):
            raise OptionError(
                "--base-url and --attribution go into TileJSON, which supports only --grid mercator; omit them."
            )
        return super().from_options(name, options, path, footprint)

    @property
    def metadata_files(self) -> MetadataFiles:
        # TileJSON supports only Web Mercator.
        return {"tiles.json": self._build_tile_json} if self.grid == "mercator" else {}

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        for name in self.metadata_files:
            match json.loads((path / name).read_bytes()):
                case {"tiles": [str(url), *_]} if url.startswith(("http://", "https://")):
                    pass
                case {"tiles": [str(), *_]} if "base_url" not in manifest.options:
                    yield Finding(
                        "warning",
                        f"{name} has a relative tile URL, from which MapLibre and OpenLayers draw nothing; "
                        "write the store with --base-url, or give them the URL template.",
                    )
                case _:
                    yield Finding("violation", f"{name} has no absolute tile URL; {UPGRADE_REMEDY}.")

    def _build_tile_json(self, manifest: StoreManifest, title: str) -> bytes:
        base_url = manifest.options["base_url"].rstrip("/") + "/" if "base_url" in manifest.options else ""
        document = {
            "tilejson": "3.0.0",
            "name": title,
            "scheme": "xyz",
            "tiles": [f"{base_url}{{z}}/{{x}}/{{y}}.{self.extension}"],
            "minzoom": manifest.levels[0],
            "maxzoom": manifest.levels[1],
            "bounds": manifest.bounds,
            "tileSize": self.tile_size,
        }
        if attribution := manifest.options.get("attribution"):
            document["attribution"] = html.escape(attribution, quote=False)  # clients render it as HTML
        return json.dumps(document, indent=1).encode()
