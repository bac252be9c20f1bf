"""Provenance: the output's tags, and the fingerprint that shows whether it is up to date."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from tsdehaze.core.redaction import redact_path
from tsdehaze.core.version import VERSION
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.dehaze.estimation.exposure import is_linear_data, select_model
from tsdehaze.pipeline.look import apply_look
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.raster.value_range import ValueRange

VERSION_TAG, SETTINGS_TAG, JOB_TAG = "TSDEHAZE_VERSION", "TSDEHAZE_SETTINGS", "TSDEHAZE_JOB"
HAZE_TAG, BATCH_TAG = "TSDEHAZE_HAZE", "TSDEHAZE_BATCH"
_PATH_SETTINGS = ("field", "protect", "match", "background", "seamlines")
# These change how a job runs, or what else it writes, but not its result.
_EXECUTION_SETTINGS = {
    *("model", "device", "batch_size", "threads", "workers", "scheduler", "shard"),
    *("save_field", "save_seamlines", "report", "preview", "dry_run", "overwrite", "merge", "work_dir"),
    "keep_format",
}


def get_output_affecting_settings(dehazer: Dehazer) -> dict[str, object]:
    """Return the settings that determine the output. Paths become base names, so that tags leak no directory."""
    settings = asdict(dehazer.settings)
    settings |= settings.pop("output") | {"overlap": dehazer.settings.tile - dehazer.stride}
    settings["cloud_mask"] = settings["cloud_mask"] and [
        Path(redact_path(mask)).name for mask in settings["cloud_mask"]
    ]
    # An explicit `overlap` also applies at scale 2, so it changes the result even if it equals the default.
    settings["uniform_overlap"] = dehazer.has_field and dehazer.settings.overlap is not None
    settings["no_balance"] = not settings.pop("balance")
    return {
        key: Path(redact_path(value)).name if key in _PATH_SETTINGS else value
        for key, value in settings.items()
        if key not in _EXECUTION_SETTINGS and value is not None and value is not False and value != {}
    }


def compute_job_fingerprint(dehazer: Dehazer, *values: object) -> str:
    return compute_fingerprint(VERSION, dehazer.model.digest, get_output_affecting_settings(dehazer), *values)


def create_result_profile(
    profile: RasterProfile,
    value_range: ValueRange,
    dehazer: Dehazer,
    fingerprint: str,
    haze: float | None,
    *,
    batch: str | None = None,
) -> RasterProfile:
    band_numbers = ",".join(str(band + 1) for band in profile.colour_bands)
    settings = get_output_affecting_settings(dehazer) | {
        "bands": band_numbers,
        "range": (value_range.black, value_range.white),
    }
    is_linear = is_linear_data(replace(profile, value_range=value_range), compute_ground_resolution(profile))
    job_tags = {
        VERSION_TAG: VERSION,
        "TSDEHAZE_MODEL": dehazer.model.name,
        "TSDEHAZE_WEIGHTS": select_model(dehazer.model, is_linear).digest,
        SETTINGS_TAG: json.dumps(settings, sort_keys=True, default=str),
        JOB_TAG: fingerprint,
    }
    if haze is not None:
        job_tags[HAZE_TAG] = str(haze)
    if batch:
        job_tags[BATCH_TAG] = batch
    inherited_tags = {
        key: value for key, value in profile.tags.get("", {}).items() if not key.startswith("TSDEHAZE_")
    }
    profile = replace(profile, tags={**profile.tags, "": inherited_tags | job_tags})
    return apply_look(profile, value_range, dehazer.settings)


def warn_if_dehazed(name: str, profile: RasterProfile) -> tuple[str, ...]:
    """Return a warning if the raster is an output of tsdehaze."""
    version = profile.tags.get("", {}).get(VERSION_TAG)
    return (f"{name} has already been dehazed, by tsdehaze {version}.",) if version else ()
