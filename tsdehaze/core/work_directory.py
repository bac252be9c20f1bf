"""The directory that holds a job's unfinished work.

It contains a lock file and one subdirectory named after the job's fingerprint. Nothing else in it is ever deleted.
"""

import hashlib
import json
import logging
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tsdehaze.core.array_store import DirectoryArrayStore
from tsdehaze.core.errors import InputError, OptionError, OutputError, ReadError
from tsdehaze.core.files import translate_os_errors

WORK_DIRECTORY_SUFFIX = ".tsdehaze-work"
_LOCK_NAME = "tsdehaze.lock"
_JOB_DIRECTORY_PATTERN = re.compile(r"tsdehaze-job-[0-9a-f]{24}")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkDirectory:
    """Everything in `path` was written by a job with this `fingerprint` of inputs and settings."""

    path: Path
    fingerprint: str

    def create_array_store(self, name: str) -> DirectoryArrayStore:
        return DirectoryArrayStore(self.path).create_substore(name)

    def create_subdirectory(self, name: str, fingerprint: str | None = None) -> "WorkDirectory":
        """Return a separate work directory for one of the job's outputs."""
        return WorkDirectory(self.create_array_store(name).directory, fingerprint or self.fingerprint)

    def delete_all(self) -> None:
        DirectoryArrayStore(self.path).delete_all()


def compute_fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def get_work_path(output: Path, qualifier: str = "", scratch_directory: Path | None = None) -> Path:
    """Return the work directory of `output`: beside it, or in `scratch_directory`.

    `qualifier` separates jobs that may write one output concurrently. A symlink at the default path is treated as
    `scratch_directory`, because several outputs may link to the same target.
    """
    path = output.with_name(f"{output.name}{'.' if qualifier else ''}{qualifier}{WORK_DIRECTORY_SUFFIX}")
    if scratch_directory is None and path.is_symlink():
        scratch_directory = path.resolve()
    if scratch_directory is None:
        return path
    return (
        scratch_directory / f"{compute_fingerprint(path.parent.resolve(), path.name)}{WORK_DIRECTORY_SUFFIX}"
    )


@contextmanager
def open_work_directory(path: Path, fingerprint: str) -> Iterator[WorkDirectory]:
    """Lock `path`, keep the work with this `fingerprint`, and delete other jobs' work. Success deletes both."""
    job_directory = path / f"tsdehaze-job-{compute_fingerprint(fingerprint)}"
    lock = FileLock(path / _LOCK_NAME, blocking=False)
    with translate_os_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise OutputError(
                f"{path} is in use by another tsdehaze run; wait for it, or choose another --out."
            ) from None
    try:
        with translate_os_errors(path):
            _delete_job_directories(path, keep=job_directory)
            if job_directory.is_dir():
                log.info("Resuming the work in %s", path)
            job_directory.mkdir(exist_ok=True)
        yield WorkDirectory(job_directory, fingerprint)
        _delete_work(path, lock)
    except (InputError, OptionError) as error:
        # A read failure may be transient. After any other error, the next run has a different fingerprint.
        if not (isinstance(error, ReadError) and any(files for _, _, files in job_directory.walk())):
            _delete_work(path, lock)
        raise
    finally:
        lock.release()


def _delete_work(path: Path, lock: BaseFileLock) -> None:
    with translate_os_errors(path):
        _delete_job_directories(path)
    lock.release()
    with suppress(OSError):  # the directory holds the user's files, or another job has just locked it
        (path / _LOCK_NAME).unlink(missing_ok=True)
        path.rmdir()


def _delete_job_directories(path: Path, keep: Path | None = None) -> None:
    for entry in list(path.iterdir()):
        if entry != keep and _JOB_DIRECTORY_PATTERN.fullmatch(entry.name):
            # Rename first, so that a partly deleted directory is never resumed.
            shutil.rmtree(entry.rename(path / f"tsdehaze-job-{secrets.token_hex(12)}"))
