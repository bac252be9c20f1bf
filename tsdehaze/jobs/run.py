"""The main job: one mosaic in, one output out."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.object_storage import is_object_url
from tsdehaze.core.redaction import get_redacting_logger
from tsdehaze.core.runner import ProgressCallback, ignore_progress
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.mosaic.seamline_export import save_seamlines
from tsdehaze.pipeline.context import Job, PathName, convert_path, open_job
from tsdehaze.pipeline.correction import correct_source
from tsdehaze.pipeline.plan import Plan, plan_job
from tsdehaze.pipeline.preflight import check_free_space
from tsdehaze.pipeline.provenance import SETTINGS_TAG
from tsdehaze.pipeline.replica import Replica
from tsdehaze.pipeline.report import Result
from tsdehaze.pipeline.staging import open_staging
from tsdehaze.raster.io.signature import check_inputs_unchanged
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.settings.job import Settings
from tsdehaze.settings.output import choose_format

log = get_redacting_logger(__name__)


def dehaze_file(
    inputs: PathName | Sequence[PathName],
    out: PathName,
    settings: Settings | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Result:
    """Dehaze a raster, or several as one mosaic, and write `out`.

    `options` are fields of `Settings` or `OutputOptions`, and override `settings`.
    """
    names = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes) else [inputs]
    with open_job(settings, options, progress, inputs=names, output=out) as job:
        if flag := job.settings.find_set_flag("min_haze", "shard", "keep_format"):
            raise OptionError(f"{flag} applies to a batch, not to one mosaic; omit it.")
        paths = [convert_path("inputs", name) for name in names]
        out = convert_path("out", out)
        if len(paths) > 1 and not (job.settings.output.format or PurePath(out).suffix):
            raise OptionError(
                f"run joins its {len(paths)} inputs into one output, and {out} has no suffix such as .tif; add one, or "
                f"give --format. For one output per input, use tsdehaze batch with a directory or a quoted glob."
            )
        if is_object_url(out):
            return job.report_results([_run_to_bucket(paths, out.rstrip("/"), job)])[0]
        return job.report_results([_run_plan(plan_job(paths, out, job.dehazer, job.runner), job)])[0]


def _run_to_bucket(paths: Sequence[str], url: str, job: Job) -> Result:
    """Write a local replica of `url`, and upload its changes."""
    if url in paths:
        raise OutputError(f"{url} would replace the input; write to another name.")
    with open_staging(job, url) as staging:
        path = staging.get_local_path(url)
        spec = choose_format(path, job.settings.output)
        replica = Replica.for_output(url, path.parent, is_directory=not spec.suffixes)
        with replica.edit_output(downloads_files=spec.is_mergeable):
            result = _run_plan(plan_job(paths, path, job.dehazer, job.runner), job)
        return staging.restore_result(result)


def _run_plan(plan: Plan, job: Job) -> Result:
    for warning in plan.warnings:
        log.warning("%s", warning)
    # A resumed job has already used an unknown part of the space that it needs.
    if not job.get_work_path(plan.output.path, plan.work_qualifier).exists():
        for path in {plan.output.path, job.settings.work_dir or plan.output.path}:
            check_free_space(path, *plan.estimate_disk_usage())
    if not job.settings.dry_run:
        return _execute_plan(plan, job)
    return Result(
        plan.source.name,
        str(plan.output.path),
        "planned",
        warnings=plan.warnings,
        details=plan.create_summary(),
    )


def _execute_plan(plan: Plan, job: Job) -> Result:
    start_time, settings = time.monotonic(), job.settings
    runner = replace(job.runner, before_commit=partial(check_inputs_unchanged, plan.signatures))
    with job.open_work_directory(plan.output.path, plan.work_qualifier, plan.fingerprint) as work:
        correction = correct_source(plan.create_correction_plan(), work, runner)
        profile = correction.raster.profile
        _log_choices(plan.dehazer, profile)
        raster: Raster = correction.raster
        if plan.feather:
            raster = plan.feather.fade_raster(raster, plan.source, work.create_array_store("edges"), runner)
        details: dict[str, Any] = plan.output.write(raster, work, runner) | correction.details
        if plan.field_output and correction.field_raster:
            plan.field_output.write(correction.field_raster, work.create_subdirectory("field"), runner)
        if settings.save_seamlines:
            layers = [layer.layer for layer in correction.composite.layers] if correction.composite else []
            save_seamlines(settings.save_seamlines, layers, profile, runner)
        if settings.preview:
            from tsdehaze.preview.data import collect_preview_data
            from tsdehaze.preview.page import write_page

            preview_data = collect_preview_data(
                correction.raster,
                correction.field,
                plan.source.list_chunks(),
                runner,
                correction.composite,
                correction.worst_steps,
            )
            write_page(
                settings.preview,
                plan.source.name,
                profile,
                preview_data,
                plan.warnings,
                details.get("acquisitions", ()),
            )
    seconds = round(time.monotonic() - start_time, 3)
    return Result(
        plan.source.name,
        str(plan.output.path),
        "done",
        seconds,
        correction.haze,
        None,
        plan.warnings,
        details,
    )


def _log_choices(dehazer: Dehazer, profile: RasterProfile) -> None:
    if profile.dtype != "uint8" or len(profile.bands) - (profile.alpha_band is not None) > 3:
        bands, value_range = ",".join(str(band + 1) for band in profile.colour_bands), profile.value_range
        log.info(
            "Dehazing bands %s, with black at %g and white at %g.",
            bands,
            value_range.black,
            value_range.white,
        )
    log.debug("%s on the %s: %s", dehazer.model.name, dehazer.model.device, profile.tags[""][SETTINGS_TAG])
