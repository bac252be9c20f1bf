"""A batch's output as a mirrored tree."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import translate_os_errors
from tsdehaze.core.redaction import redact_path
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.jobs.batch.discovery import Entry, check_unique_stems
from tsdehaze.jobs.batch.targets.base import BatchTarget
from tsdehaze.jobs.batch.targets.damage import clear_damage_marker, has_zeroed_header, is_marked_damaged
from tsdehaze.jobs.batch.targets.state import (
    STATE_KEYS,
    OutputState,
    read_note,
    read_tagged_state,
)
from tsdehaze.outputs.registry import (
    plan_output,
    read_store_manifest,
)
from tsdehaze.outputs.storage.manifest import (
    BATCH_STATE_SUFFIX,
)
from tsdehaze.outputs.writer import OutputWriter
from tsdehaze.pipeline.provenance import BATCH_TAG
from tsdehaze.raster.profile import RasterProfile
from tsdehaze.settings.formats import find_format_by_suffix
from tsdehaze.settings.output import OutputOptions

CDB_STATE_NAME = "ExtMetadata/tsdehaze-batch"


@dataclass(frozen=True, kw_only=True)
class TreeTarget(BatchTarget):
    """One output per input, in a mirrored tree. A GeoTIFF's state is in its tags; other formats have a note."""

    suffix: str
    keeps_format: bool = False  # if True, `suffix` is empty and each stem has its own
    is_cdb: bool = False  # whether `out` mirrors a CDB, whose root may hold only the standard's directories

    @property
    def mirrors_tiles(self) -> bool:
        options = self.options
        return not (options.format or options.co or options.dst_crs or options.res)

    def name_outputs(self, entries: list[Entry]) -> list[Entry]:
        if not self.keeps_format:
            return entries
        suffixes = (os.path.splitext(redact_path(entry.path).partition("?")[0])[1] for entry in entries)
        return [
            entry._replace(stem=entry.stem + (suffix if _is_file_format(suffix) else ".tif"))
            for entry, suffix in zip(entries, suffixes, strict=True)
        ]

    def get_options(self, path: Path) -> OutputOptions:
        """With `keeps_format`, --co and --quality apply to the outputs whose format has them."""
        if not (self.keeps_format and (spec := find_format_by_suffix(path.suffix))):
            return self.options
        options = self.options if "co" in spec.options else replace(self.options, co={})
        return options if "quality" in spec.options else replace(options, quality=None)

    def has_tagged_state(self, stem: str) -> bool:
        return stem.endswith(".tif") if self.keeps_format else self.suffix == ".tif"

    @property
    def state_directory(self) -> Path:
        return self.out / (CDB_STATE_NAME if self.is_cdb else BATCH_STATE_SUFFIX)

    @property
    def work_anchor(self) -> Path:
        return self.out / ".batch"

    def get_output_path(self, stem: str) -> str:
        return f"{self.out}{os.sep}{stem}{self.suffix}"

    def check_output(self, entries: list[Entry]) -> None:
        check_unique_stems(entries)
        if self.out.exists() and not self.out.is_dir():
            raise OutputError(f"{self.out} is a file; --out must be a directory.")

    def plan_sample_output(self, profile: RasterProfile) -> OutputWriter:
        path = self.out / f".sample{'.tif' if self.keeps_format else self.suffix}"
        return plan_output(path, profile, replace(self.get_options(path), merge=False, overwrite=False))

    def read_state(self, sheet: InputFile) -> OutputState | None:
        if not os.path.lexists(path := self.get_output_path(sheet.stem)):
            return None
        if self.has_tagged_state(sheet.stem):
            state = read_tagged_state(path)
        elif note := read_note(self._get_note_path(sheet.stem)):
            state = OutputState(*(note[key] for key in STATE_KEYS))
            with suppress(OutputError):  # the writer reports a damaged manifest
                if (
                    os.path.isdir(path)
                    and (manifest := read_store_manifest(Path(path)))
                    and manifest.tags.get(BATCH_TAG) not in (state.origin, sheet.path_origin)
                ):
                    return OutputState()
        else:
            return OutputState()
        if is_marked_damaged(self.out, sheet.stem + self.suffix):
            # A zeroed header, the usual result of a power failure, has no tag and no data to lose.
            return OutputState(state.origin or (sheet.origin if has_zeroed_header(path) else None))
        return state

    def check_replaceable(self, sheet: InputFile, state: OutputState | None) -> None:
        if state is None or state.origin == sheet.path_origin:
            return
        if state.origin != sheet.origin or sheet.stem in self.archive.foreign_stems:
            raise OutputError(
                f"{self.get_output_path(sheet.stem)} exists, and no batch made it from {sheet.path}; "
                "add --overwrite to replace it."
            )

    @contextmanager
    def open_output(self, stem: str, scratch_directory: Path) -> Iterator[Path]:
        """Yield the local path to write. The output has been published when the context ends."""
        with translate_os_errors(path := Path(self.get_output_path(stem))):
            path.parent.mkdir(parents=True, exist_ok=True)
        yield path

    def write_state(self, sheet: InputFile, fingerprint: str | None, haze: float | None = None) -> None:
        """Record the output as complete or, without a `fingerprint`, as pending."""
        if fingerprint:
            clear_damage_marker(self.out, sheet.stem + self.suffix)
        if not self.has_tagged_state(sheet.stem):
            self._write_note(sheet.stem, sheet, fingerprint, haze)


def _is_file_format(suffix: str) -> bool:
    return bool((spec := find_format_by_suffix(suffix)) and not spec.is_mergeable)
