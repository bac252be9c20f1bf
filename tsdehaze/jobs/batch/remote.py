"""Running a batch whose source or output is in object storage."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.object_storage import is_object_url, read_object, upload_object
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.bucket_discovery import list_bucket_inputs
from tsdehaze.jobs.batch.catalog import InputFile, create_catalog
from tsdehaze.jobs.batch.digests import DigestCache, fingerprint_job, fingerprint_sheets
from tsdehaze.jobs.batch.discovery import list_companion_files, list_inputs
from tsdehaze.jobs.batch.execution import Batch
from tsdehaze.jobs.batch.targets.selection import create_target, is_store_target
from tsdehaze.jobs.batch.targets.state import NOTES_DIRECTORY, REBUILD_MARKER
from tsdehaze.jobs.batch.targets.tree import CDB_STATE_NAME
from tsdehaze.outputs.registry import read_store_identity, read_store_manifest
from tsdehaze.outputs.storage.manifest import BATCH_STATE_SUFFIX, OWNER_TAG
from tsdehaze.pipeline.context import Job
from tsdehaze.pipeline.preflight import resolve_output_path
from tsdehaze.pipeline.replica import Replica
from tsdehaze.pipeline.report import Result
from tsdehaze.pipeline.staging import open_staging
from tsdehaze.settings.formats import find_format_by_suffix

FORMAT_VERSION = 1
_COMPLETION_NAME = "complete.json"


def run_remote_batch(source: str, out: str, job: Job, record_job: Callable[[Job], None]) -> list[Result]:
    source, out = (name.rstrip("/") if is_object_url(name) else name for name in (source, out))
    with open_staging(job, out if is_object_url(out) else Path(out).absolute()) as staging:
        is_staged = is_object_url(out)
        out_path = staging.get_local_path(out) if is_staged else resolve_output_path(out)
        inputs = (
            list_bucket_inputs(source, out, staging)
            if is_object_url(source)
            else list_inputs(source, out_path)
        )
        batch = Batch(source, inputs, out_path, job, record_job, restore_result=staging.restore_result)
        if not is_staged:
            return batch.process_inputs()
        batch = replace(batch, job=staging.move_work(job), is_staged=True)
        is_store = is_store_target(out_path, job.settings)
        if is_store or (inputs.tile_sets and create_target(out_path, job.settings, inputs).mirrors_tiles):
            return _run_on_replica(batch, out, is_store)
        return _write_sheets_directly(batch, out)


def _write_sheets_directly(batch: Batch, url: str) -> list[Result]:
    state = Replica(
        url,
        batch.out,
        directories=[BATCH_STATE_SUFFIX],
        includes_name=lambda name: f"/{NOTES_DIRECTORY}/" not in name,
    )
    state.pull_files()
    return replace(batch, url=url, publish_state=state.push_files).process_inputs()


def _run_on_replica(batch: Batch, url: str, is_store: bool) -> list[Result]:
    """Download the output, update it, and upload the changes. Skip all that if nothing has changed."""
    settings, name = batch.job.settings, batch.out.name
    if settings.shard:
        raise OptionError(f"--shard needs locks to share the store {url}, and a bucket has none; omit it.")
    if is_store and url.count("/") < 3:
        raise OptionError(f"A store keeps its state beside it, so {url} needs a prefix, such as {url}/tiles.")
    is_database = is_store and find_format_by_suffix(batch.out.suffix)
    replica = Replica.for_output(url, batch.out.parent, is_directory=not is_database)
    replica.includes_name = lambda name: not name.endswith(f"tsdehaze-batch/{_COMPLETION_NAME}")
    state_name = f"{name}{BATCH_STATE_SUFFIX}" if is_store else f"{name}/{_get_tree_state_name(batch)}"
    replica.directories = [*replica.directories, *([state_name] if is_store else [])]
    completion_url = f"{replica.prefix}/{state_name}/{_COMPLETION_NAME}"
    Replica(replica.prefix, replica.root, (), [state_name], lambda name: "/digests-" in name).pull_files()
    digests = DigestCache(replica.root / state_name, batch.job)
    input_fingerprint = _fingerprint_inputs(batch, digests)
    if not (settings.output.overwrite or settings.preview):
        fingerprint = compute_fingerprint(input_fingerprint, replica.list_remote())
        if results := _load_completion(completion_url, fingerprint, batch, url):
            return results
    replica.pull_files()
    digests.save_digests()
    identity = read_store_identity(batch.out) if is_store else ""
    results = batch.process_inputs()
    if settings.dry_run:
        return results
    pending_state = _create_pending_state(replica)
    manifest = read_store_manifest(batch.out) if is_store else None
    if manifest and manifest.identity != identity and OWNER_TAG in manifest.tags:
        # The store is new or rebuilt, so after an interrupted upload, a rebuild is both exact and no slower.
        pending_state[f"{state_name}/{NOTES_DIRECTORY}/{REBUILD_MARKER}"] = b""
    replica.check_unchanged()
    replica.push_files(pending_state)
    if all(result.status != "failed" for result in results):
        # `results` and the entries are in the same order once the staged paths are URLs.
        fields = {
            "fingerprint": compute_fingerprint(input_fingerprint, replica.list_remote()),
            "outputs": [(result.output[len(url) :], result.haze) for result in results],
        }
        upload_object(completion_url, dump_versioned_json(fields, FORMAT_VERSION).encode())
    return results


def _get_tree_state_name(batch: Batch) -> str:
    tile_set = batch.inputs.tile_sets.get(batch.inputs.root)
    return CDB_STATE_NAME if tile_set and tile_set.layout == "cdb" else BATCH_STATE_SUFFIX


def _fingerprint_inputs(batch: Batch, digests: DigestCache) -> str:
    tile_sets = batch.inputs.tile_sets
    entries = [entry for entry in batch.inputs.entries if entry.path not in tile_sets]
    catalog = fingerprint_sheets(create_catalog(batch.job.settings, entries), digests)
    tile_paths = [
        path
        for directory, tile_set in tile_sets.items()
        for path in (*(tile.path for tile in tile_set.tiles), *list_companion_files(directory, tile_set))
    ]
    return compute_fingerprint(
        fingerprint_job(batch.job.dehazer, digests),
        batch.job.settings.keep_format,
        [sheet.fingerprint if isinstance(sheet, InputFile) else None for sheet in catalog],
        list(map(batch.inputs.get_relative_path, tile_paths)),
        digests.digest_files(tile_paths),
    )


def _load_completion(completion_url: str, fingerprint: str, batch: Batch, url: str) -> list[Result]:
    """Return a "skipped" result for each input, or [] unless the last batch left this `fingerprint`."""
    with suppress(OutputError):
        stored_fingerprint, outputs = parse_versioned_json(
            read_object(completion_url) or b"",
            lambda fields, _: (fields["fingerprint"], fields["outputs"]),
            name=completion_url,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
        )
        if stored_fingerprint == fingerprint:
            names = sorted(
                batch.restore_result(Result(entry.path, "", "skipped")).input
                for entry in batch.inputs.entries
            )
            return [
                Result(name, url + output, "skipped", haze=haze)
                for name, (output, haze) in zip(names, outputs, strict=True)
            ]
    return []


def _create_pending_state(replica: Replica) -> dict[str, bytes]:
    """Return the state files that differ from the bucket's, with every output marked as not written."""
    state = {}
    for name in (name for name in replica.list_changed() if "tsdehaze-batch/" in name):
        state[name] = (replica.root / name).read_bytes()
        if name.endswith(".json") and "origin" in (fields := json.loads(state[name])):
            state[name] = json.dumps(fields | {"fingerprint": None, "mosaics": {}}).encode()
    return state
