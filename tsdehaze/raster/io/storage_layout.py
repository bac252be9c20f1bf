"""The files and stored blocks of a dataset, which determine the cost of reading it."""

from collections.abc import Sequence
from pathlib import Path

from rasterio.io import DatasetReader

from tsdehaze.raster.io.dataset_pool import acquire_dataset
from tsdehaze.raster.profile import RasterProfile

SEQUENTIAL_DRIVERS = {"PNG", "JPEG", "GIF", "WEBP"}


def list_dataset_files(name: str, dataset: DatasetReader) -> tuple[str, ...]:
    files = dict.fromkeys([name, *dataset.files])
    unopened = [file for file in dataset.files[1:] if file.lower().endswith(".vrt")]
    while unopened:  # GDAL lists a VRT's sources, but not theirs
        with acquire_dataset(inner := unopened.pop(), object()) as nested:
            unopened += [file for file in nested.files if file not in files and file.lower().endswith(".vrt")]
            files.update(dict.fromkeys([inner, *nested.files]))
    return tuple(files)


def read_storage_layout(
    dataset: DatasetReader, profile: RasterProfile, raster_paths: Sequence[str]
) -> tuple[tuple[int, int], bool]:
    """Return the shape of the stored blocks, and whether random access is slow."""
    if dataset.driver == "VRT":
        # A VRT's block size is virtual; use the block shape of its first source file.
        sheet = next((path for path in raster_paths if Path(path).suffix.lower() != ".vrt"), None)
        if sheet:
            with acquire_dataset(sheet, object()) as first:
                (_, width), has_slow_random_access = read_storage_layout(first, profile, ())
            # Chunks as wide as the mosaic split the sheets' strips least often.
            return ((1, profile.width) if width > profile.region_size else (1, 1)), has_slow_random_access
    height, width = dataset.block_shapes[0]
    is_sequential = dataset.driver.startswith("JP2") or dataset.driver in SEQUENTIAL_DRIVERS
    return (height, width), is_sequential or width > profile.region_size or not Path(dataset.name).exists()
