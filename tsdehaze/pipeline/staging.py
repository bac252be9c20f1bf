"""The local directory in which a job holds the objects that it reads or writes as files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tsdehaze.core.errors import TsdehazeError
from tsdehaze.core.work_directory import WORK_DIRECTORY_SUFFIX, compute_fingerprint, open_work_directory
from tsdehaze.pipeline.context import Job
from tsdehaze.pipeline.report import Result


@dataclass(frozen=True)
class Staging:
    """The object `SCHEME://BUCKET/KEY` has the local path `root/SCHEME/BUCKET/KEY`."""

    root: Path

    def move_work(self, job: Job) -> Job:
        """Return `job` with a --work-dir, so that work that is kept after a failure outlives `root`."""
        settings = job.settings.replace_options(work_dir=self.root.parents[1])
        return replace(job, dehazer=replace(job.dehazer, settings=settings))

    def get_local_path(self, url: str) -> Path:
        return self.root / url.replace("://", "/", 1)

    def restore_urls(self, text: str) -> str:
        for scheme in ("s3", "gs", "az"):
            text = text.replace(f"{self.root / scheme}{os.sep}", f"{scheme}://")
        return text

    def restore_result(self, result: Result) -> Result:
        return replace(
            result,
            input=self.restore_urls(result.input),
            output=self.restore_urls(result.output),
            error=result.error and self.restore_urls(result.error),
            warnings=tuple(map(self.restore_urls, result.warnings)),
        )


@contextmanager
def open_staging(job: Job, *identity: object) -> Iterator[Staging]:
    """Lock the directory of the job with this `identity`, in --work-dir or the user's cache. Success deletes it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tsdehaze").absolute()
    fingerprint = compute_fingerprint(*identity, job.settings.shard, job.settings.dry_run)
    directory = job.settings.work_dir or cache
    with open_work_directory(directory / f"{fingerprint}{WORK_DIRECTORY_SUFFIX}", fingerprint) as work:
        staging = Staging(work.path)
        try:
            yield staging
        except TsdehazeError as error:
            error.args = (staging.restore_urls(str(error)),)
            raise
