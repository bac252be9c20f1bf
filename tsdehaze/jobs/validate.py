"""Validating an output, for use as a build gate."""

import os
from pathlib import Path

from tsdehaze.core.errors import OptionError
from tsdehaze.core.object_storage import is_object_url
from tsdehaze.core.runner import ProgressCallback, create_thread_runner, ignore_progress
from tsdehaze.jobs.batch.targets.damage import mark_damaged_store
from tsdehaze.jobs.batch.validation import validate_batch
from tsdehaze.outputs.validate import Validation, is_store_directory, upgrade_output, validate_output
from tsdehaze.raster.io.dataset_pool import open_gdal_session


def validate(
    path: str | os.PathLike[str], *, upgrade: bool = False, progress: ProgressCallback = ignore_progress
) -> Validation:
    """Decode every tile of a GeoTIFF, a CDB, a store or a batch's outputs. Errors are listed in `faults`, not
    raised.

    Damaged outputs of a batch are marked, so that a rerun rewrites them. `upgrade` first migrates a tile store of an
    earlier release, and rewrites its metadata.
    """
    with open_gdal_session(), create_thread_runner(progress_callback=progress) as runner:
        if is_object_url(path):
            raise OptionError(
                f"{path} is not on a local or mounted disk; download it, and validate the copy."
            )
        path = Path(path)
        if os.path.isdir(path) and not is_store_directory(path) and (result := validate_batch(path, runner)):  # noqa: PTH112
            return result
        if upgrade:
            upgrade_output(path)
        result = validate_output(path, runner)
        if result.damage_count:
            mark_damaged_store(path.resolve())
        return result
