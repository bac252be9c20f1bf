"""Rebuilding a store that has imagery where its inputs no longer do, because a merge cannot erase pixels."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tsdehaze.core.errors import InputError, OptionError, OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.redaction import get_redacting_logger
from tsdehaze.dehaze.dehazer import Dehazer
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile
from tsdehaze.jobs.batch.coverage import compute_coverage
from tsdehaze.jobs.batch.merge_order import find_overlaps
from tsdehaze.jobs.batch.partitions import Partition
from tsdehaze.jobs.batch.planning import BatchPlan, plan_batch
from tsdehaze.jobs.batch.targets.store import StoreTarget
from tsdehaze.outputs.registry import check_foreign_imagery
from tsdehaze.outputs.storage.clearing import clear_store, has_foreign_tables
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.settings.job import Settings

log = get_redacting_logger(__name__)


def plan_store_batch(
    catalog: Sequence[InputFile | FailedInput], dehazer: Dehazer, target: StoreTarget, job_fingerprint: str
) -> BatchPlan:
    """Plan an update of the store or, if it holds outdated imagery, a rebuild."""
    settings = dehazer.settings
    if reason := find_rebuild_reason(target, catalog, settings):
        if obstacle := find_rebuild_obstacle(target, catalog, settings):
            raise OutputError(f"{target.out} must be rebuilt because {reason}, but {obstacle}.")
    else:
        plan = plan_batch(catalog, dehazer, target, job_fingerprint)
        base = find_changed_base(target, plan.partitions)
        if base and not find_rebuild_obstacle(target, catalog, settings):
            reason = f"{base.path} lies beneath finer imagery"
    if reason:
        log.info("%s is rebuilt because %s.", target.out, reason)
        # No note matches this identity, so no sheet is skipped.
        plan = plan_batch(
            catalog, dehazer, replace(target, store_identity="cleared"), job_fingerprint
        )._replace(needs_rebuild=True)
    for sheet, _ in (task for partition in plan.partitions for task in partition.tasks):
        with suppress(InputError, OptionError):  # reported when the input is processed
            check_foreign_imagery(
                target.out, sheet.grid_signature.create_profile(sheet.global_rect), settings.output
            )
    return plan


def find_rebuild_reason(
    target: StoreTarget, catalog: Sequence[InputFile | FailedInput], settings: Settings
) -> str | None:
    """Return why the store must be cleared before this batch writes to it, or None."""
    if not target.store_identity:
        return None
    if target.rebuild_marker.exists():
        return f"{target.out} is damaged or partly cleared"
    inputs = {target.inputs.get_relative_path(sheet.path): sheet for sheet in catalog}
    directories = {os.path.dirname(path) for path in inputs}
    for note in target.iter_merged_notes():
        # Other batches may share the store; their inputs are not this batch's concern.
        if note.get("archive") != target.archive.identity:
            continue
        name = note["path"]
        path = name if "://" in name else f"{target.inputs.anchor}/{name}"
        if (sheet := inputs.get(name)) is None:
            was_deleted = os.path.dirname(name) in directories and not os.path.lexists(path)
            if note["source"] == target.source or (was_deleted and "://" not in path):
                return f"{path} is no longer an input"
        elif isinstance(sheet, InputFile) and sheet.fingerprint != note["stamp"]:
            try:
                coverage = compute_coverage(open_input(sheet.path, settings))
            except Exception:  # reported when the input is processed
                continue
            if coverage != note["coverage"] and note["cover"] == target.merge_options:
                return f"the position, size or valid area of {path} has changed"
    return None


def find_changed_base(target: StoreTarget, partitions: Sequence[Partition]) -> InputFile | None:
    """Return a pending sheet beneath a finer one in the store, whose edge tiles a merge would not update."""
    if not target.store_identity:
        return None
    layers = [[task.sheet for task in partition.tasks] for partition in partitions]
    overlaps = find_overlaps(layers)
    for sheet in (sheet for layer in layers for sheet in layer if sheet.path in overlaps):
        note, resolution = (
            target.read_note(sheet),
            compute_ground_resolution(sheet.grid_signature.profile) or 0,
        )
        if note and "coverage" not in note:  # it failed before, and must not cause a rebuild in every rerun
            continue
        for upper in overlaps[sheet.path]:
            if (
                compute_ground_resolution(upper.grid_signature.profile) or 0
            ) < 0.9 * resolution and "coverage" in target.read_note(upper):
                return sheet
    return None


def find_rebuild_obstacle(
    target: StoreTarget, catalog: Sequence[InputFile | FailedInput], settings: Settings
) -> str | None:
    """Return the cause and the remedy, if clearing the store could delete what this run does not rewrite."""
    if not target.owns_store() or has_foreign_tables(target.out):
        return (
            "it may hold data that this batch did not write; choose a new --out or, to keep the outdated "
            f"imagery, delete {target.notes_directory} and use --merge"
        )
    if flag := "--merge" if settings.output.merge else settings.find_set_flag("shard"):
        return f"{flag} never clears a store; run the batch once without {flag}, or choose a new --out"
    for sheet in catalog:
        if isinstance(sheet, FailedInput) and "coverage" in target.read_note(sheet):
            return f"{sheet.path} is unreadable; restore or remove it, and rerun"
    return None


def clear_for_rebuild(target: StoreTarget) -> None:
    """The marker makes a rerun repeat an interrupted clearing."""
    write_atomically(target.rebuild_marker, "", durable=True)
    clear_store(target.out)
    with translate_os_errors(target.notes_directory):
        shutil.rmtree(target.notes_directory)
        target.notes_directory.mkdir()
