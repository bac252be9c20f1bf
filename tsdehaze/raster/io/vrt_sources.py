"""Splitting a plain mosaic VRT into its sources.

Each source becomes an in-memory VRT of its own, so that GDAL resamples and masks it as it does in the mosaic.
"""

import math
import os
import secrets
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from affine import Affine

from tsdehaze.core.errors import ReadError
from tsdehaze.core.rect import Rect
from tsdehaze.raster.io.dataset_pool import acquire_dataset
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.profile import Block

_MASK = "mask,1"  # the <SourceBand> of a dataset's mask
_RECT_ATTRIBUTES = ("xOff", "yOff", "xSize", "ySize")
_SOURCE_TAGS = ("SimpleSource", "ComplexSource", "AveragedSource")
_GEOMETRY_TAGS = {"SourceFilename", "SourceBand", "SourceProperties", "SrcRect", "DstRect", "OpenOptions"}
_MASKING_TAGS = {"NODATA", "UseMaskBand"}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class VrtSource(FileSource):
    """One source, on the pixel grid of its VRT. `name` is the source's path, and `xml` is what GDAL opens."""

    xml: str = ""
    upsampling: float = 1.0  # VRT pixels per source pixel

    def _read_window(self, rect: Rect, shape: tuple[int, int]) -> Block:
        try:
            return FileSource._read_window(replace(self, name=self.xml), rect, shape)
        except ReadError as error:
            raise ReadError(self.name + str(error).partition("</VRTDataset>")[2]) from None


type _Box = tuple[float, float, float, float]  # in the order of _RECT_ATTRIBUTES


class _Placement(NamedTuple):
    """The transform from a source's pixels to the VRT's. Affine is too slow for thousands of sources."""

    left: float
    top: float
    x_scale: float = 1
    y_scale: float = 1

    def map_box(self, box: _Box) -> _Box:
        left, top, x_scale, y_scale = self
        return left + box[0] * x_scale, top + box[1] * y_scale, box[2] * x_scale, box[3] * y_scale


class _Entry(NamedTuple):
    """One source: its element in each band, by band number or _MASK, and its bounds in the VRT."""

    elements: dict[str, Element]
    rect: Rect


def split_vrt(source: FileSource) -> list[FileSource]:
    """Return the sources of a VRT that only mosaics several rasters, in drawing order, or else `[source]`."""
    profile, transform = source.profile, source.profile.georeference.transform
    if len(source.files) < 2 or transform is None or transform.is_degenerate:
        return [source]
    bands, entries = _parse_mosaic(source.name, source.token, 0)
    if len(entries) < 2:
        return [source]
    values = {field.name: getattr(source, field.name) for field in fields(FileSource)}
    parts: list[FileSource] = []
    for entry in entries:
        element, rect, nodata = entry.elements["1"], entry.rect, profile.nodata
        if not profile.supports_nodata:  # a source may still be transparent over earlier ones
            if element.find("UseMaskBand") is not None or (
                element.findtext("NODATA") and source.palette is not None
            ):
                return [source]
            nodata = float(text) if (text := element.findtext("NODATA")) else None
        georeference = replace(
            profile.georeference, transform=transform @ Affine.translation(rect.left, rect.top)
        )
        path = element.findtext("SourceFilename", "")
        values |= {
            "name": path,
            "files": (path,),
            "token": secrets.token_hex(8),
            "profile": replace(
                profile, height=rect.height, width=rect.width, nodata=nodata, georeference=georeference
            ),
        }
        xml = _write_source_xml(bands, entry, None if profile.supports_nodata else nodata)
        parts.append(
            VrtSource(**values, xml=xml, upsampling=math.sqrt(math.prod(_get_placement(element)[2:])))
        )
    return parts


def _parse_mosaic(name: str, token: object, depth: int) -> tuple[dict[str, Element], list[_Entry]]:
    """Return the bands and the sources of a dataset, with nested mosaics flattened. Empty unless it is a mosaic."""
    with acquire_dataset(name, token) as dataset:
        if dataset.driver != "VRT" or depth > _MAX_DEPTH:
            return {}, []
        root, bounds = fromstring(dataset.tags(ns="xml:VRT")["xml:VRT"]), Rect.from_size(*dataset.shape)
    bands = {str(number): band for number, band in enumerate(root.findall("VRTRasterBand"), 1)}
    if (mask_band := root.find("MaskBand/VRTRasterBand")) is not None:
        bands[_MASK] = mask_band
    columns = [[child for child in band if child.tag.endswith("Source")] for band in bands.values()]
    if (
        root.get("subClass")
        or len(set(map(len, columns))) != 1
        or not all(_is_plain_band(band, column) for band, column in zip(bands.values(), columns, strict=True))
    ):
        return {}, []
    directory, entries = os.path.dirname(os.path.realpath(name) if os.path.islink(name) else name), []  # noqa: PTH114, PTH120 (Path corrupts URLs)
    for elements in zip(*columns, strict=True):
        if len({(element.findtext("SourceFilename"), _get_placement(element)) for element in elements}) > 1:
            return {}, []  # stacked bands
        for filename in (element.findall("SourceFilename")[0] for element in elements):
            if filename.attrib.pop("relativeToVRT", "0") == "1":
                if ":" in (filename.text or ""):  # a subdataset, whose path is embedded in its name
                    return {}, []
                filename.text = os.path.join(directory, filename.text or "")  # noqa: PTH118
        entry = _Entry(
            dict(zip(bands, elements, strict=True)), _get_target_rect(elements[0]).intersect(bounds)
        )
        entries += _flatten_entry(entry, bands, depth)
    # Drop the sources, which would make each later search of a band linear.
    for band in bands.values():
        band[:] = band.findall("NoDataValue")
    return bands, [entry for entry in entries if entry.rect.area]


def _is_plain_band(band: Element, sources: list[Element]) -> bool:
    if band.get("subClass", "VRTSourcedRasterBand") != "VRTSourcedRasterBand":
        return False
    if band.find("MaskBand") is not None or band.find("HideNoDataValue") is not None:
        return False
    is_alpha = band.findtext("ColorInterp") == "Alpha"
    for source in sources:
        tags = {child.tag for child in source}
        if is_alpha and float(source.findtext("ScaleRatio", "1")) == 0:  # gdalbuildvrt -addalpha
            tags -= {"ScaleOffset", "ScaleRatio"}
        if (
            source.tag not in _SOURCE_TAGS
            or not {"SourceFilename", "SrcRect", "DstRect"} <= tags <= _GEOMETRY_TAGS | _MASKING_TAGS
        ):
            return False
    return True


def _flatten_entry(entry: _Entry, bands: dict[str, Element], depth: int) -> list[_Entry]:
    """Return the sources of a nested mosaic, placed in the outer one, or `[entry]` for any other raster."""
    first = entry.elements["1"]
    if not (name := first.findtext("SourceFilename", "")).lower().endswith(".vrt"):
        return [entry]
    inner_bands, inner_entries = _parse_mosaic(name, object(), depth + 1)
    keys = {key: element.findtext("SourceBand", "1") for key, element in entry.elements.items()}
    if not inner_entries or any(
        inner_key not in inner_bands or inner_bands[inner_key].get("dataType") != bands[key].get("dataType")
        for key, inner_key in keys.items()
    ):
        return [entry]
    placement, entries = _get_placement(first), []
    for inner in inner_entries:
        elements = {}
        for key, outer_element in entry.elements.items():
            elements[key] = element = deepcopy(inner.elements[keys[key]])
            for child in outer_element:
                if child.tag not in _GEOMETRY_TAGS and element.find(child.tag) is None:
                    element.tag = "ComplexSource"
                    element.append(child)
            _move_target(element, placement)
        rect = _round_outwards(placement.map_box((inner.rect.left, inner.rect.top, *inner.rect.shape[::-1])))
        entries.append(
            _Entry(elements, rect.intersect(entry.rect).intersect(_get_target_rect(elements["1"])))
        )
    return entries


def _get_box(element: Element, tag: str) -> _Box:
    left, top, width, height = map(float, map(element.findall(tag)[0].attrib.__getitem__, _RECT_ATTRIBUTES))
    return left, top, width, height


def _get_placement(element: Element) -> _Placement:
    source, target = _get_box(element, "SrcRect"), _get_box(element, "DstRect")
    x_scale, y_scale = target[2] / source[2], target[3] / source[3]
    return _Placement(target[0] - source[0] * x_scale, target[1] - source[1] * y_scale, x_scale, y_scale)


def _get_target_rect(element: Element) -> Rect:
    return _round_outwards(_get_box(element, "DstRect"))


def _round_outwards(box: _Box) -> Rect:
    """Return the pixels that GDAL writes for a <DstRect>, with its tolerance."""
    left, top, width, height = box
    return Rect(
        math.floor(top + 1e-3),
        math.floor(left + 1e-3),
        math.ceil(top + height - 1e-3),
        math.ceil(left + width - 1e-3),
    )


def _move_target(element: Element, placement: _Placement) -> None:
    values = map(repr, placement.map_box(_get_box(element, "DstRect")))
    element.findall("DstRect")[0].attrib.update(zip(_RECT_ATTRIBUTES, values, strict=True))


def _write_source_xml(bands: dict[str, Element], entry: _Entry, nodata: float | None) -> str:
    """Return a VRT of `entry.rect` that has only this source. Modifies `entry.elements`."""
    root = Element("VRTDataset", rasterXSize=str(entry.rect.width), rasterYSize=str(entry.rect.height))
    for key, element in entry.elements.items():
        band = SubElement(
            SubElement(root, "MaskBand") if key == _MASK else root, "VRTRasterBand", bands[key].attrib
        )
        if text := bands[key].findtext("NoDataValue", "" if nodata is None else repr(nodata)):
            SubElement(band, "NoDataValue").text = text
        _move_target(element, _Placement(-entry.rect.left, -entry.rect.top))
        band.append(element)
    return tostring(root, "unicode")
