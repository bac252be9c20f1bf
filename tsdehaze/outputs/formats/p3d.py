"""Sheets for the `resample` compiler of Prepar3D and FSX: image, blend mask and .inf file."""

import re
from pathlib import Path

import cv2
import numpy as np
import tifffile

from tsdehaze.core.errors import OptionError
from tsdehaze.core.files import replace_atomically, write_atomically
from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.codecs.geotags import build_wgs84_tags
from tsdehaze.outputs.images import DILATION_RADIUS, add_alpha, block_to_image, dilate_colour
from tsdehaze.outputs.sheets.writer import SheetWriter
from tsdehaze.outputs.transform import OutputTransform, plan_transform
from tsdehaze.outputs.writer import SizeEstimate
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.geo.footprint import WGS84
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.settings.output import OutputOptions

_MAX_SHEET_SIZE = 4096  # a sheet is held in memory


class P3dWriter(SheetWriter):
    suffixes = (".tif", "_mask.tif", ".inf")

    @staticmethod
    def choose_transform(
        profile: RasterProfile, options: OutputOptions, coverage: Coverage
    ) -> OutputTransform:
        if (options.sheet_size or 0) > _MAX_SHEET_SIZE:
            raise OptionError(
                f"--sheet-size is {options.sheet_size}, but the maximum for p3d is {_MAX_SHEET_SIZE}."
            )
        return plan_transform(profile, WGS84, options.parse_pixel_size(), rgb8=True, coverage=coverage)

    def estimate_size(self) -> SizeEstimate:
        valid_area = self.output_transform.profile.bounds.area * self.output_transform.coverage.fraction
        return SizeEstimate(3 * len(self.sheet_rects), int(3 * valid_area), 0, valid_area * 50 / 1e9)

    def write_sheet(self, sheet: Raster, stem: Path, work: WorkDirectory, runner: Runner) -> list[str]:
        transform = sheet.profile.georeference.transform
        assert transform is not None
        image, mask_name, inf_name = (stem.name + suffix for suffix in self.suffixes)
        colour, alpha = _read_colour_and_alpha(sheet)  # the compiler reads a fourth band as a water mask
        layers = {image: colour} if alpha.min() == 255 else {image: colour, mask_name: alpha}
        for name, pixels in layers.items():
            with replace_atomically(stem.with_name(name), directory=work.path) as partial:
                tifffile.imwrite(
                    partial,
                    pixels,
                    photometric="rgb" if pixels.ndim == 3 else "minisblack",
                    compression="lzw",
                    bigtiff=False,
                    extratags=build_wgs84_tags(transform),
                    metadata=None,
                    maxworkers=1,
                )
        # BGL names share one namespace across sceneries, and the compiler accepts only ASCII.
        bgl_name = f"{re.sub(r'[^A-Za-z0-9-]+', '_', self.path.resolve().name)}_{stem.name}"
        write_atomically(
            stem.with_name(inf_name), _build_inf(image, mask_name if mask_name in layers else None, bgl_name)
        )
        return [*layers, inf_name]


plan = P3dWriter.plan


def _read_colour_and_alpha(sheet: Raster) -> tuple[np.ndarray, np.ndarray]:
    bounds = sheet.profile.bounds
    colour, alpha = np.full((*bounds.shape, 3), 128, np.uint8), np.zeros(bounds.shape, np.uint8)
    for chunk in bounds.split_on_grid(1024):
        padded = chunk.pad(DILATION_RADIUS).intersect(bounds)
        if (image := block_to_image(sheet.read(padded))) is not None:
            part = add_alpha(dilate_colour(image))[chunk.to_slices(padded)]
            colour[chunk.to_slices(bounds)] = cv2.cvtColor(part, cv2.COLOR_RGBA2RGB)
            alpha[chunk.to_slices(bounds)] = part[..., 3]
    return colour, alpha


def _build_inf(image: str, mask_name: str | None, bgl_name: str) -> str:
    imagery = {**_build_source_section(image, "Imagery"), "Variation": "All"}
    sections: dict[str, dict[str, str]] = {"Source": imagery}
    if mask_name:
        sections = {
            "Source": {"Type": "MultiSource", "NumberOfSources": "2"},
            "Source1": {**imagery, "Channel_BlendMask": "2.0"},
            "Source2": _build_source_section(mask_name, "None"),
        }
    sections["Destination"] = {
        "DestDir": '"."',
        "DestBaseFileName": f'"{bgl_name}"',
        "DestFileType": "BGL",
        "LOD": "Auto",
    }
    return "\r\n".join(
        f"[{section}]\r\n" + "".join(f"{key} = {value}\r\n" for key, value in entries.items())
        for section, entries in sections.items()
    )


def _build_source_section(name: str, layer: str) -> dict[str, str]:
    return {"Type": "GeoTIFF", "Layer": layer, "SourceDir": '"."', "SourceFile": f'"{name}"'}
