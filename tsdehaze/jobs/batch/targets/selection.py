"""Choosing the kind of a batch's output from --out and the settings."""

import os
from dataclasses import replace
from pathlib import Path

from tsdehaze.core.errors import OptionError
from tsdehaze.core.redaction import redact_path
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.discovery import Inputs
from tsdehaze.jobs.batch.targets.store import StoreTarget
from tsdehaze.jobs.batch.targets.tree import TreeTarget
from tsdehaze.outputs.registry import (
    get_output_suffix,
    is_mergeable,
    read_store_identity,
)
from tsdehaze.settings.job import Settings
from tsdehaze.settings.output import OutputOptions


def create_target(out: Path, settings: Settings, inputs: Inputs) -> TreeTarget | StoreTarget:
    options = settings.output
    background = options.background and redact_path(options.background)
    background = background and os.path.basename(os.path.normpath(background))  # it moves with a checkout
    merge_options = compute_fingerprint(settings.nodata, options.parse_zoom_range(), background)
    if is_store_target(out, settings):
        return StoreTarget(
            out,
            options,
            merge_options,
            read_store_identity(out),
            inputs=inputs._replace(entries=[], tile_sets={}),
            compatible_merge_options=tuple(
                compute_fingerprint(settings.nodata, options.parse_zoom_range(), other_background)
                for other_background in (None, options.background)
            ),
        )
    if flag := settings.find_set_flag("feather") or (
        settings.composite != "last" and f"--composite {settings.composite}"
    ):
        raise OptionError(
            f"{flag} combines overlapping inputs, but this batch writes each input to its own output; "
            "give --out a tile store, or use tsdehaze run."
        )
    suffix = "" if settings.keep_format else get_output_suffix(out, _get_naming_options(options))
    return TreeTarget(out, options, merge_options, suffix=suffix, keeps_format=settings.keep_format)


def is_store_target(out: Path, settings: Settings) -> bool:
    is_store = is_mergeable(out, _get_naming_options(settings.output))
    if settings.keep_format and (is_store or settings.output.format):
        raise OptionError(
            "--keep-format gives each output its input's format; omit --format, and give --out a directory."
        )
    return is_store


def _get_naming_options(options: OutputOptions) -> OutputOptions:
    """Whether --quality applies depends on the inputs, and is checked with them."""
    return replace(options, quality=None)
