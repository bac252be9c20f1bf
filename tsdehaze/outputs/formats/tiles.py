"""A directory of COG sheets, with world files, a VRT and a GeoJSON index."""

import json
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import rasterio
from affine import Affine
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import MaskFlags

from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.rect import Rect
from tsdehaze.core.runner import Runner, get_cpu_count
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.codecs.xml_text import create_element, serialise_document
from tsdehaze.outputs.geotiff.cog import list_sidecars, plan_cog
from tsdehaze.outputs.sheets.writer import SheetWriter
from tsdehaze.outputs.transform import OutputTransform, plan_transform
from tsdehaze.outputs.writer import SizeEstimate
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.geo.coordinates import PixelTransformer, get_source_crs, wrap_longitude
from tsdehaze.raster.geo.footprint import WGS84
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.settings.output import OutputOptions

_VRT_NAME, _INDEX_NAME = "mosaic.vrt", "index.geojson"


class CogSheetWriter(SheetWriter):
    suffixes = (".tif", ".tfw")
    index_names = (_VRT_NAME, _INDEX_NAME)
    uses_runner = True

    @staticmethod
    def choose_transform(
        profile: RasterProfile, options: OutputOptions, coverage: Coverage
    ) -> OutputTransform:
        has_transform = (
            profile.georeference.crs and profile.georeference.transform
        )  # as opposed to GCPs or RPCs
        crs = options.dst_crs or (None if has_transform else get_source_crs(profile))
        return plan_transform(profile, crs, options.parse_pixel_size(), options.rgb8, coverage)

    def estimate_size(self) -> SizeEstimate:
        profile, rects = self.output_transform.profile, self.sheet_rects
        # Sheets without a valid pixel are not written, so only those in `rects` count.
        sheet_fraction = sum(rect.area for rect in rects) / profile.bounds.area
        coverage = Coverage(fraction=min(self.output_transform.coverage.fraction / sheet_fraction, 1))
        total = plan_cog(
            self.path / _VRT_NAME, profile, self.co, overwrite=True, coverage=coverage
        ).estimate_size()
        return SizeEstimate(
            2 * len(rects) + 2,
            int(total.size * sheet_fraction),
            int(total.scratch * sheet_fraction * min(get_cpu_count() / len(rects), 1)),
            total.core_seconds * sheet_fraction + self.output_transform.estimate_warp_seconds(),
        )

    def write_sheet(self, sheet: Raster, stem: Path, work: WorkDirectory, runner: Runner) -> list[str]:
        path = stem.with_suffix(".tif")
        with translate_os_errors(path):
            path.unlink(missing_ok=True)
        plan_cog(path, sheet.profile, self.co, overwrite=True).write(sheet, work, runner)
        write_atomically(world_path := stem.with_suffix(".tfw"), build_world_file(sheet.profile))
        return [file.name for file in (path, world_path, *list_sidecars(path)) if file.exists()]

    def write_index(self, directory: Path, sheets: Mapping[str, Rect], profile: RasterProfile) -> None:
        write_atomically(directory / _VRT_NAME, build_mosaic_vrt(directory, sheets, profile))
        write_atomically(directory / _INDEX_NAME, build_geojson_index(sheets, profile))


plan = CogSheetWriter.plan


def build_world_file(profile: RasterProfile) -> str:
    """A world file refers to the centre of the first pixel, and some readers do not accept exponents."""
    assert profile.georeference.transform is not None
    a, b, c, d, e, f = (profile.georeference.transform @ Affine.translation(0.5, 0.5))[:6]
    return "".join(f"{np.format_float_positional(value + 0.0, trim='0')}\n" for value in (a, d, b, e, c, f))


def build_mosaic_vrt(directory: Path, sheets: Mapping[str, Rect], profile: RasterProfile) -> bytes:
    """Take the bands from a stored sheet, since lossy codecs replace alpha and nodata with a mask."""
    assert profile.georeference.crs is not None
    assert profile.georeference.transform is not None

    def create_sources(band: object) -> list[Element]:
        return [
            create_element(
                "SimpleSource",
                create_element("SourceFilename", name, relativeToVRT=1),
                create_element("SourceBand", band),
                create_element("SrcRect", xOff=0, yOff=0, xSize=rect.width, ySize=rect.height),
                create_element("DstRect", xOff=rect.left, yOff=rect.top, xSize=rect.width, ySize=rect.height),
            )
            for name, rect in sheets.items()
        ]

    with rasterio.open(directory / next(iter(sheets))) as sheet:
        band_fields = {
            "Description": sheet.descriptions,
            "NoDataValue": sheet.nodatavals,
            "ColorInterp": [interpretation.name.title() for interpretation in sheet.colorinterp],
            "Offset": sheet.offsets,
            "Scale": sheet.scales,
            "UnitType": sheet.units,
        }
        bands = [
            create_element(
                "VRTRasterBand",
                *(
                    create_element(tag, values[band - 1])
                    for tag, values in band_fields.items()
                    if values[band - 1] is not None
                ),
                *create_sources(band),
                dataType=typename_fwd[dtype_rev[sheet.dtypes[0]]],
                band=band,
            )
            for band in sheet.indexes
        ]
        if profile.has_mask_band or sheet.mask_flag_enums[0] == [MaskFlags.per_dataset]:
            bands.append(
                create_element(
                    "MaskBand", create_element("VRTRasterBand", *create_sources("mask,1"), dataType="Byte")
                )
            )
    return serialise_document(
        create_element(
            "VRTDataset",
            create_element("SRS", profile.georeference.crs.to_wkt()),
            create_element(
                "GeoTransform", ", ".join(map(repr, map(float, profile.georeference.transform.to_gdal())))
            ),
            create_element(
                "Metadata",
                *(create_element("MDI", value, key=key) for key, value in profile.tags.get("", {}).items()),
            ),
            *bands,
            rasterXSize=profile.width,
            rasterYSize=profile.height,
        )
    )


def build_geojson_index(sheets: Mapping[str, Rect], profile: RasterProfile) -> bytes:
    pixel_transformer = PixelTransformer(profile, WGS84)
    features = [
        {
            "type": "Feature",
            "properties": {"location": name},
            "geometry": _build_geometry(pixel_transformer, rect),
        }
        for name, rect in sheets.items()
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def _build_geometry(pixel_transformer: PixelTransformer, rect: Rect) -> dict[str, object] | None:
    """Return an anticlockwise polygon split at the antimeridian, or None if the edge has no coordinates."""
    ramp = np.linspace(0, 1, 8, endpoint=False)
    x_fractions = np.concatenate([0 * ramp, ramp, 0 * ramp + 1, 1 - ramp, [0]])
    x, y = pixel_transformer.to_map(
        rect.left + x_fractions * rect.width,
        rect.top + np.append(np.roll(x_fractions[:-1], -8), 0) * rect.height,
    )
    if not np.isfinite(x + y).all():
        return None
    x = np.unwrap(x, period=360)
    if abs(x[-1] - x[0]) > 180:  # the ring encloses a pole
        pole = np.copysign(90, y[0])
        x, y = np.append(x, [x[-1], x[0], x[0]]), np.append(y, [pole, pole, y[0]])
    x += wrap_longitude(x.min() + 1e-9, 0, 360) - (x.min() + 1e-9)
    ring = np.stack([x, y], axis=1)[:: 1 if (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() > 0 else -1]
    if x.max() <= 180 + 1e-6:
        return {"type": "Polygon", "coordinates": [ring.round(8).tolist()]}
    parts = (_clip_ring(ring, -1), _clip_ring(ring, 1) - (360, 0))
    return {"type": "MultiPolygon", "coordinates": [[part.round(8).tolist()] for part in parts]}


def _clip_ring(ring: np.ndarray, sign: int) -> np.ndarray:
    """Return the part of `ring` west (`sign` -1) or east (`sign` 1) of 180 degrees."""
    points = []
    for start, end in pairwise(ring):
        if sign * (start[0] - 180) >= 0:
            points.append(start)
        if (start[0] - 180) * (end[0] - 180) < 0:
            points.append(start + (end - start) * (180 - start[0]) / (end[0] - start[0]))
    return np.array([*points, points[0]])
