"""Opening a job's inputs: the imagery, and the auxiliary files on which its result depends."""

import os
from pathlib import Path

from tsdehaze.core.errors import InputError
from tsdehaze.core.redaction import is_virtual_path
from tsdehaze.dehaze.correction.protection import explain_unused_mask, open_protection
from tsdehaze.mosaic.seamlines import check_seamlines
from tsdehaze.pipeline.layers import NO_MASK
from tsdehaze.raster.geo.vector_file import is_vector_path, list_vector_files
from tsdehaze.raster.imagery import list_input_files, open_imagery
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.products.band_files import BandFiles
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.job import Settings


def open_input(path: str | os.PathLike[str] | BandFiles, settings: Settings) -> FileSource:
    return open_imagery(path, bands=settings.bands, nodata=settings.nodata)


def list_auxiliary_files(settings: Settings) -> list[str]:
    """Return the files that the settings name as inputs, with their sidecars and VRT sources."""
    rasters = [settings.field, settings.match]
    if (background := settings.output.background) and (
        is_virtual_path(background) or Path(background).exists()
    ):
        rasters.append(os.fspath(background))
    areas = [settings.protect, settings.seamlines]
    areas += [mask for mask in settings.cloud_mask or () if mask != NO_MASK]
    files: list[str] = []
    for path in filter(None, (*rasters, *areas)):
        is_vector = path in areas and is_vector_path(path)
        files += list_vector_files(path) if is_vector else list_input_files(os.fspath(path))
    return files


def check_auxiliary_inputs(
    settings: Settings, profile: RasterProfile, *, is_entire_job: bool
) -> tuple[str, ...]:
    """Validate --protect, --seamlines and --match, and return warnings.

    The mask and the seamlines must intersect `profile` only if `is_entire_job`.
    """
    if (
        settings.protect
        and not open_protection(settings.protect, profile).intersects(profile.bounds)
        and is_entire_job
    ):
        raise InputError(
            f"--protect {settings.protect} does not intersect the input, so nothing would be protected; "
            f"{explain_unused_mask(settings.protect)}."
        )
    if settings.seamlines:
        check_seamlines(settings.seamlines, profile, must_intersect=is_entire_job)
    if not settings.match:
        return ()
    from tsdehaze.mosaic.reference import open_reference

    return open_reference(settings.match, profile).warnings
