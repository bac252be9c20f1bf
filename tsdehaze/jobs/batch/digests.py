"""Identifying inputs by their content, with size and timestamps as the fast path."""

import os
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from tsdehaze.core.content_digest import compute_content_digest
from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import write_atomically
from tsdehaze.core.object_storage import is_object_url
from tsdehaze.core.redaction import is_virtual_path, redact_path
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile
from tsdehaze.jobs.batch.signatures import compute_signatures
from tsdehaze.pipeline.context import Job
from tsdehaze.pipeline.inputs import list_auxiliary_files
from tsdehaze.pipeline.provenance import compute_job_fingerprint
from tsdehaze.raster.io.sidecars import SidecarIndex
from tsdehaze.raster.io.signature import Signature, compute_sample_checksum, find_archive

FORMAT_VERSION = 1
_SAMPLE_COUNT, _SAMPLE_BYTES = 4, 4096


class DigestCache:
    """The digests of local files by path, size, timestamps and sampled content. It may be deleted at any time.

    Each shard saves its own file, and loads those of all shards.
    """

    def __init__(self, directory: Path, job: Job, *, reads_content: bool = True) -> None:
        self._path = directory / f"digests-{job.settings.shard_name or 'all'}.json"
        self._runner, self._reads_content = job.runner, reads_content
        self._digests: dict[str, str] = {}
        self._used: dict[str, str] = {}
        for path in directory.glob("digests-*.json"):
            self._digests |= _load_digests(path)

    def digest_files(self, paths: Iterable[str]) -> list[str]:
        return self.digest_signatures(compute_signatures(paths))

    def digest_signatures(
        self, signatures: Sequence[tuple[str, Signature]], *, reads_content: bool = True
    ) -> list[str]:
        """Return an object's ETag, a local file's digest, or else a fingerprint of the signature."""
        keys, unknown = [], {}
        for name, signature in signatures:
            path = find_archive(name) or name
            if is_object_url(name):
                key = str(signature[-1])
            elif is_virtual_path(path) or not self._reads_content:
                key = compute_fingerprint(signature)
            else:
                # The sample distinguishes files of equal size and timestamps, as after retargeting a link.
                checksum = compute_sample_checksum(path, _SAMPLE_COUNT, _SAMPLE_BYTES)
                key = compute_fingerprint(path, signature, checksum)
                if key in self._digests:
                    self._used[key] = self._digests[key]
                elif reads_content and checksum is not None:
                    unknown[key] = path
            keys.append(key)
        digests = self._runner.map("checksum", _digest_file, list(unknown.values())) if unknown else ()
        for key, digest in zip(unknown, digests, strict=True):
            if digest:
                self._digests[key] = self._used[key] = digest
        return [self._digests.get(key, key) for key in keys]

    def save_digests(self) -> None:
        with suppress(OSError, OutputError):  # an output that is up to date may be read-only
            if self._used and self._used != _load_digests(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path, dump_versioned_json({"digests": self._used}, FORMAT_VERSION))


def fingerprint_sheets(
    catalog: Sequence[InputFile | FailedInput],
    digests: DigestCache,
    needed_paths: Container[str] | None = None,
) -> list[InputFile | FailedInput]:
    """Set each `fingerprint`. Sheets outside `needed_paths` are not read, so theirs may depend on timestamps."""
    groups: dict[bool, list[InputFile]] = {True: [], False: []}
    for sheet in (sheet for sheet in catalog if isinstance(sheet, InputFile)):
        groups[needed_paths is None or sheet.path in needed_paths].append(sheet)
    updated = {}
    for is_needed, sheets in groups.items():
        signatures = [item for sheet in sheets for item in sheet.signatures]
        values = iter(digests.digest_signatures(signatures, reads_content=is_needed))
        for sheet in sheets:
            suffix = os.path.splitext(redact_path(sheet.path))[1]
            contents = [next(values) for _ in sheet.signatures]
            fingerprint = compute_fingerprint(sheet.stem.replace(os.sep, "/"), suffix, contents)
            updated[sheet.path] = sheet._replace(fingerprint=fingerprint)
    return [updated.get(sheet.path, sheet) for sheet in catalog]


def fingerprint_job(dehazer: Dehazer, digests: DigestCache) -> str:
    """Return a fingerprint of the version, weights and settings, and of the files that the settings name."""
    files = SidecarIndex().add_sidecars(list_auxiliary_files(dehazer.settings))
    return compute_job_fingerprint(dehazer, digests.digest_files(files))


def _digest_file(path: str) -> str | None:
    with suppress(OSError):  # reported when the input is processed
        return compute_content_digest(path)
    return None


def _load_digests(path: Path) -> dict[str, str]:
    with suppress(OSError, OutputError):
        return parse_versioned_json(
            path.read_bytes(),
            lambda fields, _: dict(fields["digests"]),
            name=path,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
        )
    return {}
