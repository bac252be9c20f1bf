"""A project of aerial images for the Microsoft Flight Simulator SDK: 16-bit PNG tiles named by quadkey."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from tsdehaze.outputs.codecs.xml_text import create_element, serialise_document
from tsdehaze.outputs.pyramid.writer import plan_pyramid
from tsdehaze.outputs.storage.manifest import StoreManifest
from tsdehaze.outputs.tiling.grids import Tile
from tsdehaze.outputs.tiling.scheme import UPGRADE_REMEDY, Finding, MetadataFiles, TilingScheme, match_groups

plan = plan_pyramid
_IMAGE_DIRECTORY = "PackageSources/CGL/aerial_images"


class Scheme(TilingScheme):
    defaults: ClassVar = {"tile_format": "png16"}
    level_range = (20, 20)
    has_ancestors = False
    glob_pattern = f"{_IMAGE_DIRECTORY}/*"

    @property
    def metadata_files(self) -> MetadataFiles:
        return {"PackageSources/CGL/CGLBuilderConfig.xml": _build_cgl_config}

    def build_templates(self, root: Path) -> dict[str, bytes | None]:
        """The SDK's Project Editor saves over both files. An existing package or project is used instead."""
        title = root.resolve().name
        name = "tsdehaze-aerial-" + (re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-") or "imagery")
        existing_package = _find_package(root)
        package = existing_package or f"PackageDefinitions/{name}.xml"
        templates: dict[str, bytes | None] = {} if existing_package else {package: _build_package(title)}
        if not _has_project(root, package):
            templates[f"{name}-project.xml"] = _build_project(name, package)
        return templates

    def check_store(self, path: Path, manifest: StoreManifest) -> Iterator[Finding]:
        if not (package := _find_package(path)):
            yield Finding("violation", f"No package definition has a CGL asset group; {UPGRADE_REMEDY}.")
        elif not _has_project(path, package):
            yield Finding("violation", f"No project file lists {package}; {UPGRADE_REMEDY}.")

    def find_tile_violation(self, data: bytes, manifest: StoreManifest) -> str | None:
        return None if data[24:25] == b"\x10" else "is not a 16-bit PNG"

    def get_stems(self, tile: Tile) -> list[str]:
        # Each quadkey digit is 2 * row bit + column bit, so binary digits read as decimal add without a carry.
        return [f"{_IMAGE_DIRECTORY}/{2 * int(f'{tile.row:b}') + int(f'{tile.column:b}'):0{tile.level}}"]

    def parse_stem(self, stem: str) -> Tile:
        (quadkey,) = match_groups(r".*/([0-3]{20})", stem)
        row, column = (int(quadkey.translate(str.maketrans("0123", bits)), 2) for bits in ("0011", "0101"))
        return Tile(len(quadkey), row, column)


def _build_cgl_config(manifest: StoreManifest, title: str) -> bytes:
    images = create_element("CGL", type="SecondaryAerialImage", input="Tiles", directory="aerial_images")
    return serialise_document(create_element("CGLBuilder", images))


def _find_package(root: Path) -> str | None:
    """Return the path of a package definition that builds aerial images."""
    for path in sorted(root.glob("PackageDefinitions/*.xml")):
        if "CGL" in _read_texts(path, "AssetGroups/AssetGroup/Type"):
            return path.relative_to(root).as_posix()
    return None


def _has_project(root: Path, package: str) -> bool:
    names = (name for path in root.glob("*.xml") for name in _read_texts(path, "Packages/Package"))
    return any(name.replace("\\", "/").lower().removeprefix("./") == package.lower() for name in names)


def _read_texts(path: Path, element_path: str) -> list[str]:
    with suppress(ElementTree.ParseError, OSError, ValueError, LookupError):
        return [(node.text or "").strip() for node in ElementTree.parse(path).iterfind(element_path)]
    return []


def _build_package(title: str) -> bytes:
    settings = {"ContentType": "SCENERY", "Title": title, "Manufacturer": "", "Creator": "tsdehaze"}
    asset_group = create_element(
        "AssetGroup",
        create_element("Type", "CGL"),
        create_element("Flags", create_element("FSXCompatibility", "false")),
        create_element("AssetDir", "PackageSources\\CGL\\"),
        create_element("OutputDir", "CGL\\"),
        Name="aerial",
    )
    return serialise_document(
        create_element(
            "AssetPackage",
            create_element("ItemSettings", *(create_element(tag, text) for tag, text in settings.items())),
            create_element("Flags", create_element("VisibleInStore", "false")),
            create_element("AssetGroups", asset_group),
            Version="0.1.0",
        )
    )


def _build_project(name: str, package: str) -> bytes:
    return serialise_document(
        create_element(
            "Project",
            create_element("OutputDirectory", "."),
            create_element("TemporaryOutputDirectory", "_PackageInt"),
            create_element("Packages", create_element("Package", package.replace("/", "\\"))),
            Version=2,
            Name=name,
            FolderName="Packages",
            MetadataFolderName="PackagesMetadata",
        )
    )
