"""A batch's output as one tile store."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tsdehaze.core.errors import OptionError, OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.adjacency import Overlaps, find_layers
from tsdehaze.jobs.batch.catalog import FailedInput, InputFile
from tsdehaze.jobs.batch.discovery import Entry, Inputs
from tsdehaze.jobs.batch.merge_order import find_overlaps, sort_by_resolution
from tsdehaze.jobs.batch.targets.base import BatchTarget
from tsdehaze.jobs.batch.targets.state import (
    REBUILD_MARKER,
    STATE_KEYS,
    OutputState,
    read_note,
)
from tsdehaze.outputs.registry import (
    plan_output,
    read_store_manifest,
)
from tsdehaze.outputs.storage.directory import OutputDirectory
from tsdehaze.outputs.storage.manifest import (
    OWNER_TAG,
    get_batch_state_directory,
    get_identity_marker,
)
from tsdehaze.outputs.writer import OutputWriter
from tsdehaze.pipeline.provenance import BATCH_TAG
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.job import Settings


@dataclass(frozen=True, kw_only=True)
class StoreTarget(BatchTarget):
    """One tile store for all inputs. `inputs` has no entries, and serves only to make paths relative."""

    inputs: Inputs
    # `merge_options` without a background, which a merge can add, and with its entire path, as 0.1.0 stored it.
    compatible_merge_options: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        """Identifies this batch among the store's writers, wherever the archive is."""
        return compute_fingerprint(self.archive.identity, self.inputs.relative_source)

    @property
    def state_directory(self) -> Path:
        return get_batch_state_directory(self.out)

    @property
    def rebuild_marker(self) -> Path:
        return self.notes_directory / REBUILD_MARKER

    def get_output_path(self, stem: str) -> str:
        return str(self.out)

    def check_output(self, entries: list[Entry]) -> None:
        if self.options.overwrite:
            raise OptionError(
                f"A batch adds to {self.out} and refuses --overwrite; delete the store, or use --merge."
            )
        self.check_merge_allowed()

    def check_merge_allowed(self) -> None:
        """Adding to a store that no batch created needs --merge, except for a CDB, whose tiles are checked instead."""
        if (
            not (self.options.merge or self.options.always_merges)
            and self.has_content()
            and not self._is_batch_store()
        ):
            raise OutputError(
                f"{self.out} exists already; add --merge to write over it, or choose another --out."
            )

    def plan_sample_output(self, profile: RasterProfile) -> OutputWriter:
        return plan_output(self.out, profile, replace(self.options, merge=True))

    def group_layers(
        self, sheets: list[InputFile], settings: Settings
    ) -> tuple[list[list[InputFile]], Overlaps]:
        # A product's cloud is filled from the sheets under it, which must be in its layer.
        products = (sheet.grid_signature.profile.product for sheet in sheets)
        selects_pixels = settings.composite != "last" or any(
            product and product.cloud_flags for product in products
        )
        layers = sort_by_resolution(find_layers(sheets, "joined" if selects_pixels else "by_depth"))
        return layers, find_overlaps(layers)

    def check_replaceable(self, sheet: InputFile, state: OutputState | None) -> None:
        if state and state.merge_options not in (
            self.merge_options,
            *self.compatible_merge_options,
        ):
            raise OutputError(
                f"{sheet.path}: {self.out} holds it with another --nodata, --zoom or --background, which a merge "
                "cannot undo; delete the store first."
            )

    def read_state(self, sheet: InputFile) -> OutputState | None:
        if os.path.lexists(self.out) and (note := self.read_note(sheet)).get("store") == self.store_identity:
            return OutputState(*(note[key] for key in STATE_KEYS))
        return None

    def write_state(
        self,
        sheet: InputFile,
        fingerprint: str | None,
        haze: float | None = None,
        coverage: str | None = None,
    ) -> None:
        """Record `sheet` as complete or, without a `fingerprint`, as pending. Pass `coverage` before merging it."""
        path, fields = self.inputs.get_relative_path(sheet.path), {}
        if coverage:
            fields = {"coverage": coverage, "stamp": sheet.fingerprint}
        elif self._is_merged(previous := self.read_note(sheet)):
            fields = {"coverage": previous["coverage"], "stamp": previous["stamp"]}
        if self.store_identity and not (marker := get_identity_marker(self.out)).exists():
            with translate_os_errors(marker):
                marker.parent.mkdir(exist_ok=True)
            write_atomically(marker, "", durable=True)
        fields |= {"path": path, "source": self.source, "archive": self.archive.identity}
        self._write_note(self._get_note_key(sheet), sheet, fingerprint, haze, **fields)

    def read_note(self, sheet: InputFile | FailedInput) -> dict[str, Any]:
        """Return the note of `sheet`, or {}. Version 1 named the notes by stem, not by path."""
        if note := read_note(self._get_note_path(self._get_note_key(sheet))):
            return note
        note = read_note(self._get_note_path(sheet.stem))
        return note if isinstance(sheet, InputFile) and note.get("origin") == sheet.path_origin else {}

    def iter_merged_notes(self) -> Iterator[dict[str, Any]]:
        """Yield the notes of the inputs that the store holds, completely or in part."""
        return filter(self._is_merged, map(read_note, sorted(self.notes_directory.glob("*.json"))))

    def has_content(self) -> bool:
        if self.out.is_dir():
            return any(path != OutputDirectory(self.out).metadata_directory for path in self.out.iterdir())
        return self.out.is_file() and self.out.stat().st_size > 0

    def owns_store(self) -> bool:
        """Return whether this batch created the store, and no other job has written to it."""
        manifest = read_store_manifest(self.out)
        return manifest is not None and manifest.tags.get(OWNER_TAG) == self.source

    def _get_note_key(self, sheet: InputFile | FailedInput) -> str:
        return f"{self.archive.identity}:{self.inputs.get_relative_path(sheet.path)}"

    def _is_batch_store(self) -> bool:
        """Return whether a batch has written to the existing store, as opposed to a predecessor at its path."""
        manifest = read_store_manifest(self.out)
        if manifest is None or not self.notes_directory.exists():
            return self.notes_directory.exists()
        return BATCH_TAG in manifest.tags or any(
            manifest.identity and read_note(path).get("store") == manifest.identity
            for path in self.notes_directory.glob("*.json")
        )

    def _is_merged(self, note: dict[str, Any]) -> bool:
        # A store has no identity until its first merge has started.
        return "coverage" in note and note["store"] in ("", self.store_identity)
