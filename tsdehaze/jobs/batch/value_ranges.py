"""One value range per radiometry key, stored with the output so that shards and later additions agree."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer, check_value_range
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.sampling import fit_value_range, read_decimated_values
from tsdehaze.raster.value_range import ValueRange

FORMAT_VERSION = 2
_MAX_SAMPLED_SHEETS = 24


def load_value_ranges(
    sheets: Sequence[InputFile], dehazer: Dehazer, directory: Path
) -> dict[str, ValueRange]:
    """Return ranges by `radiometry_key`. `sheets` are those of all shards, which thus agree without a shared
    directory.
    """
    by_radiometry = defaultdict(list)
    for sheet in sheets:
        by_radiometry[sheet.grid_signature.radiometry_key].append(sheet)
    return {
        key: dehazer.get_known_value_range(group[0].grid_signature.profile)
        or _load_or_estimate_range(
            directory / f"tone-{compute_fingerprint(key, dehazer.settings.nodata)}.json", group, dehazer
        )
        for key, group in by_radiometry.items()
    }


def _read_range(path: Path, profile: RasterProfile) -> ValueRange | None:
    """Return None if `path` is missing, or is version 1 and may have taken fill for black or reflectance for DN."""

    def build_range(fields: dict[str, Any], version: int) -> ValueRange | None:
        is_float = np.dtype(profile.dtype).kind == "f"
        if version == 1 and (fields["black"] < 0 or (is_float and fields["white"] > 100)):
            return None
        return ValueRange(fields["black"], fields["white"], fields["saturates"])

    if not path.exists():
        return None
    with translate_os_errors(path):
        return parse_versioned_json(
            path.read_bytes(),
            build_range,
            name=path,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
            remedy="delete it, and the outputs that used it will be rewritten",
        )


def _load_or_estimate_range(path: Path, sheets: Sequence[InputFile], dehazer: Dehazer) -> ValueRange:
    profile, settings = sheets[0].grid_signature.profile, dehazer.settings
    if value_range := _read_range(path, profile):
        return value_range
    samples = [np.empty((0, len(profile.colour_bands)), profile.dtype)]
    for sheet in sheets[:: -(-len(sheets) // _MAX_SAMPLED_SHEETS)] if not settings.dry_run else ():
        with suppress(InputError):  # reported when the input is processed
            source = open_input(sheet.path, settings)
            check_value_range(source.name, source.profile, settings)
            samples.append(read_decimated_values(source))
    values = np.concatenate(samples)
    value_range = fit_value_range(values, profile)
    if values.size:
        with translate_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / "lock"):
                if stored_range := _read_range(path, profile):  # written by a concurrent shard
                    return stored_range
                fields = dict(zip(("black", "white", "saturates"), astuple(value_range), strict=True))
                write_atomically(path, dump_versioned_json(fields, FORMAT_VERSION))
    return value_range
