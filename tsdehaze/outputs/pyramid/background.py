"""Parsing --background."""

import os
import re
from contextlib import suppress
from pathlib import Path

from PIL import ImageColor

from tsdehaze.core.errors import InputError, OptionError
from tsdehaze.outputs.pyramid.renderer import Fill
from tsdehaze.raster.geo.coordinates import PixelTransformer
from tsdehaze.raster.geo.footprint import WGS84
from tsdehaze.raster.imagery import open_imagery
from tsdehaze.raster.rgb8 import Rgb8Raster


def plan_fill(
    background: str | os.PathLike[str] | None, output_path: Path, resolution: float | None = None
) -> tuple[Fill, object]:
    """Return the fill, and a value for the job's fingerprint that changes whenever the fill does.

    `resolution` is the input's, in metres per pixel, which selects the level of a tile directory.
    """
    if background is None:
        return Fill(), None
    name = os.fspath(background)
    if colour := _parse_colour(name) if isinstance(background, str) else None:
        return Fill(colour), colour
    if not (os.path.lexists(name) or name.startswith("/vsi") or "://" in name):
        raise OptionError(
            f"--background {name} is neither a colour nor a file; give R,G,B, #RRGGBB, a name or a raster."
        )
    source = open_imagery(name, reference_resolution=resolution)
    files = [Path(file) for file in source.files if Path(file).is_file()]
    if output_path.exists() and any(
        path.exists() and path.samefile(output_path) for path in (Path(name), *files)
    ):
        raise OptionError(f"--background {name} is the output; add --merge to update its tiles.")
    if source.profile.dtype != "uint8":
        raise InputError(
            f"The background {name} is {source.profile.dtype}; make it 8-bit first, as with --rgb8."
        )
    try:
        PixelTransformer(source.profile, WGS84)
    except InputError as error:
        raise InputError(
            f"The background {name} is not georeferenced; give a raster with a CRS and a transform."
        ) from error
    signatures = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return Fill(raster=Rgb8Raster(source, prefer_mask=True)), (name, signatures)


def _parse_colour(text: str) -> tuple[int, ...] | None:
    with suppress(ValueError):
        colour = ImageColor.getrgb(f"rgb({text})" if re.fullmatch(r"[\d, ]+", text) else text)
        if len(colour) == 3 and max(colour) < 256:
            return colour
    return None
