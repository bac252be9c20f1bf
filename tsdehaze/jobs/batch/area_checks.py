"""Checking that a batch's --protect mask and --seamlines apply to at least one input."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

from tsdehaze.core.errors import InputError
from tsdehaze.core.rect import Rect
from tsdehaze.dehaze.correction.protection import explain_unused_mask, open_protection
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.mosaic.seamlines import check_seamlines


def check_mask_intersects(mask: Path | str, sheets: Sequence[InputFile]) -> None:
    """Raise InputError if `mask` intersects none of `sheets`, which are those of all shards."""
    for group, extent in _iter_extents(sheets):
        with suppress(InputError):
            protection = open_protection(mask, group[0].grid_signature.create_profile(extent))
            if any(
                protection.intersects(sheet.global_rect.translate(-extent.top, -extent.left))
                for sheet in group
            ):
                return
    if sheets:
        open_protection(
            mask, sheets[0].grid_signature.profile
        )  # raises the specific error for a malformed mask
        raise InputError(
            f"--protect {mask} intersects no input, so nothing would be protected; "
            f"{explain_unused_mask(mask)}."
        )


def check_seamlines_intersect(path: Path | str, sheets: Sequence[InputFile]) -> None:
    """Raise InputError if the seamlines at `path` lie outside the extents of all `sheets`."""
    for group, extent in _iter_extents(sheets):
        with suppress(InputError):
            check_seamlines(path, group[0].grid_signature.create_profile(extent), must_intersect=True)
            return
    if sheets:
        check_seamlines(path, sheets[0].grid_signature.profile, must_intersect=True)


def _iter_extents(sheets: Sequence[InputFile]) -> Iterator[tuple[list[InputFile], Rect]]:
    """Yield the sheets of each pixel grid, which is the fast path, and then each alone, for a file without a CRS."""
    by_grid = defaultdict(list)
    for sheet in sheets:
        by_grid[sheet.grid_signature.grid_key or sheet.path].append(sheet)
    for group in (*by_grid.values(), *([sheet] for sheet in sheets)):
        yield group, reduce(Rect.union, (sheet.global_rect for sheet in group))
