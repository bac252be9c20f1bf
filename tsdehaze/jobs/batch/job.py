"""The batch entry point."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.object_storage import is_object_url
from tsdehaze.core.runner import ProgressCallback, ignore_progress
from tsdehaze.jobs.batch.discovery import list_inputs
from tsdehaze.jobs.batch.execution import Batch
from tsdehaze.jobs.batch.failures import propagate_callback_errors
from tsdehaze.jobs.batch.remote import run_remote_batch
from tsdehaze.jobs.batch.targets.selection import is_store_target
from tsdehaze.pipeline.context import PathName, convert_path, open_job
from tsdehaze.pipeline.documents import PREVIEW_MARK, REPORT_MARK, is_replaceable, is_stream
from tsdehaze.pipeline.preflight import (
    resolve_output_path,
)
from tsdehaze.pipeline.report import Result
from tsdehaze.settings.job import Settings


def dehaze_batch(
    source: PathName,
    out: PathName,
    settings: Settings | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> list[Result]:
    """Dehaze the rasters of a directory, a glob, a list file or a bucket, and return their results, sorted by input.

    An invalid input does not stop the batch: its status is "failed". `options` are as for `dehaze_file`.
    """
    with (
        open_job(
            settings,
            options,
            progress,
            inputs=source,
            output=out,
            check_settings=partial(_check_documents, out),
        ) as job,
        propagate_callback_errors(job.runner) as runner,
    ):
        settings = job.settings
        if flag := settings.find_set_flag("field", "save_field", "save_seamlines"):
            raise OptionError(f"{flag} belongs to one mosaic, not to a batch; use tsdehaze run.")
        if settings.cloud_mask:
            raise OptionError(
                "--cloud-mask belongs to one input, and a batch cannot pair masks with its inputs; "
                "use tsdehaze run, or mark the cloud as nodata in each input."
            )
        source, out = convert_path("source", source), convert_path("out", out)
        jobs = [job := replace(job, runner=runner)]
        if is_object_url(source) or is_object_url(out):
            results = run_remote_batch(source, out, job, jobs.append)
        else:
            out_path = resolve_output_path(out)
            results = Batch(
                source, list_inputs(source, out_path), out_path, job, jobs.append
            ).process_inputs()
        return replace(job, dehazer=jobs[-1].dehazer).report_results(results)


def _check_documents(out: PathName, settings: Settings) -> None:
    """A batch to a store refuses --overwrite, so the error for an existing document must not suggest that flag."""
    if is_store_target(Path(convert_path("out", out)), settings):
        for path, mark in ((settings.report, REPORT_MARK), (settings.preview, PREVIEW_MARK)):
            if path and not is_stream(path) and path.is_file() and not is_replaceable(path, mark):
                raise OutputError(
                    f"{path} exists and is not a {mark} file; delete it, or choose another name."
                )
