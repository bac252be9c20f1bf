"""`--exposure auto` for an archive: one value, stored with the output so that shards and later additions agree."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.dehaze.dehazer import Dehazer, check_value_range
from tsdehaze.jobs.batch.catalog import InputFile
from tsdehaze.jobs.batch.tile_directories import list_mosaics
from tsdehaze.pipeline.context import Job
from tsdehaze.pipeline.exposure import MAX_SAMPLE_COUNT, estimate_exposure, set_exposure
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.raster.io.source import FileSource
from tsdehaze.raster.tiles.source import create_tile_source
from tsdehaze.raster.tiles.tile_set import TileSet

FORMAT_VERSION = 1


def resolve_batch_exposure(
    job: Job, sheets: Sequence[InputFile], tile_sets: Sequence[TileSet], directory: Path
) -> Dehazer:
    """Return the job's dehazer, with a number in place of the exposure "auto"."""
    if job.settings.exposure != "auto":
        return job.dehazer
    settings = job.settings
    key = compute_fingerprint(
        settings.model, settings.strength, settings.bands, settings.range, settings.nodata
    )
    path = directory / f"exposure-{key}.json"
    if not path.exists():
        if job.settings.dry_run:
            return job.dehazer
        exposure = estimate_exposure(job.dehazer, _open_samples(job, sheets, tile_sets), job.runner)
        with translate_os_errors(path):
            directory.mkdir(parents=True, exist_ok=True)
            with FileLock(directory / "lock"):
                if not path.exists():  # else a concurrent shard has written it
                    write_atomically(path, dump_versioned_json({"exposure": exposure}, FORMAT_VERSION))
    return set_exposure(
        job.dehazer,
        parse_versioned_json(
            path.read_bytes(),
            lambda fields, _: float(fields["exposure"]),
            name=path,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
            remedy="delete it",
        ),
    )


def _open_samples(job: Job, sheets: Sequence[InputFile], tile_sets: Sequence[TileSet]) -> list[FileSource]:
    """Open the tile directories or, without any, some of the sheets with the most common radiometry."""
    sources: list[FileSource] = [
        create_tile_source(tile_set.root, tile_set, tiles, job.settings.nodata)
        for tile_set in tile_sets
        for tiles in list_mosaics(tile_set)
    ]
    for key, _ in (
        () if sources else Counter(sheet.grid_signature.radiometry_key for sheet in sheets).most_common(1)
    ):
        group = [sheet for sheet in sheets if sheet.grid_signature.radiometry_key == key]
        for sheet in group[:: -(-len(group) // MAX_SAMPLE_COUNT)]:
            with suppress(InputError):  # reported when the input is processed
                source = open_input(sheet.path, job.settings)
                check_value_range(source.name, source.profile, job.settings)
                sources.append(source)
    return sources
