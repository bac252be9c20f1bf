"""Dehazing a tile directory into one with the same names, levels and codecs."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tsdehaze.core.errors import OptionError, OutputError, TsdehazeError
from tsdehaze.core.files import sync_tree, translate_os_errors, write_atomically
from tsdehaze.core.union_find import UnionFind
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.digests import DigestCache, fingerprint_job
from tsdehaze.jobs.batch.discovery import list_companion_files
from tsdehaze.jobs.batch.targets.base import BatchTarget
from tsdehaze.outputs.tile_mirror import TileMirror
from tsdehaze.pipeline.context import Job
from tsdehaze.pipeline.correction import CorrectionPlan, correct_source
from tsdehaze.pipeline.inputs import check_auxiliary_inputs, list_auxiliary_files
from tsdehaze.pipeline.layers import create_layers
from tsdehaze.pipeline.plan import estimate_seconds
from tsdehaze.pipeline.preflight import check_free_space
from tsdehaze.pipeline.provenance import compute_job_fingerprint
from tsdehaze.pipeline.report import Result
from tsdehaze.raster.io.header import check_size
from tsdehaze.raster.io.signature import check_inputs_unchanged, compute_input_signatures
from tsdehaze.raster.tiles.layouts import TileFile
from tsdehaze.raster.tiles.source import check_tile_options, create_tile_source
from tsdehaze.raster.tiles.tile_set import TileSet

FORMAT_VERSION = 1
_CLUSTER_GAP = 2**14  # pixels; tiles that are further apart do not affect each other's haze field
_SECONDS_PER_GIGAPIXEL = 30


def list_mosaics(tile_set: TileSet) -> list[list[TileFile]]:
    """Return the groups of tiles that are each estimated as one mosaic: neighbours of one level that has imagery."""
    levels = {tile.level for tile in tile_set.tiles}
    imagery_levels = tile_set.find_imagery_levels() | {level for level in levels if level + 1 not in levels}
    block_size, blocks = max(_CLUSTER_GAP // tile_set.tile_size, 1), defaultdict(list)
    for tile in tile_set.tiles:
        if tile.level in imagery_levels:
            position = tile.row // block_size, tile.column // tile.span // block_size
            blocks[(tile.level, tile.layer, tile.span), *position].append(tile)
    keys = sorted(blocks)
    indices, components = {key: index for index, key in enumerate(keys)}, UnionFind(len(keys))
    for (grid, row, column), index in indices.items():
        for neighbour in product([grid], (row, row + 1), (column - 1, column, column + 1)):
            components.join(index, indices.get(neighbour, index))
    return [[tile for index in group for tile in blocks[keys[index]]] for group in components.list_groups()]


def dehaze_tile_directory(
    directory: str,
    tile_set: TileSet,
    output_directory: Path,
    target: BatchTarget,
    job: Job,
    digests: DigestCache,
) -> Result:
    start_time = time.monotonic()
    mirror = TileMirror(
        Path(directory), output_directory, replace(tile_set, tiles=()), job.settings.output.quality
    )
    state_path = (
        target.state_directory
        / f"tiles-{compute_fingerprint(str(output_directory.relative_to(target.out)))}.json"
    )
    try:
        result = _TileDirectoryJob(tile_set, mirror, state_path, target, job, digests).dehaze_tiles()
    except OptionError:
        raise
    except TsdehazeError as error:
        return Result(directory, str(output_directory), "failed", error=str(error))
    return replace(result, seconds=round(time.monotonic() - start_time, 3), warnings=tile_set.warnings)


@dataclass(frozen=True)
class _TileDirectoryJob:
    """The state file has the haze level of each finished mosaic by its fingerprint, so that a rerun skips it."""

    tile_set: TileSet
    mirror: TileMirror
    state_path: Path
    target: BatchTarget
    job: Job
    digests: DigestCache

    def dehaze_tiles(self) -> Result:
        name, settings = str(self.mirror.source_directory), self.job.settings
        check_tile_options(name, settings.bands, settings.nodata)
        companions, mosaics = list_companion_files(name, self.tile_set), list_mosaics(self.tile_set)
        paths = [*(tile.path for tile in self.tile_set.tiles), *companions]
        state = self._load_state(paths)
        job_fingerprint = fingerprint_job(self.job.dehazer, self.digests)
        digests = dict(zip(paths, self.digests.digest_files(paths), strict=True))

        def fingerprint_files(files: Sequence[str]) -> str:
            """The result changes if an output is missing."""
            return compute_fingerprint(
                job_fingerprint,
                [
                    (file[len(name) :], digests[file], self.mirror.get_output_path(file).exists())
                    for file in files
                ],
            )

        result = Result(name, str(self.mirror.output_directory), "skipped", haze=state.get("haze"))
        if state.get("fingerprint") == fingerprint_files(paths):
            return result
        input_bytes = sum(Path(path).stat().st_size for path in paths if Path(path).exists())
        if settings.dry_run:
            return replace(result, status="planned", details=self._estimate_cost(mosaics, input_bytes))
        if not state:
            check_free_space(self.target.out, input_bytes // 2, 2 * input_bytes)
        previous, levels, copied_count = state.get("mosaics", {}), [], 0
        # Only the mosaics that are still up to date stay on record while the others are written.
        fingerprints = [fingerprint_files([tile.path for tile in tiles]) for tiles in mosaics]
        finished = {key: previous[key] for key in fingerprints if key in previous}
        self._save_state({"mosaics": finished})
        for tiles, fingerprint in zip(mosaics, fingerprints, strict=True):
            if fingerprint not in finished:
                haze, count = self._dehaze_mosaic(tiles)
                fingerprint, copied_count = (
                    fingerprint_files([tile.path for tile in tiles]),
                    copied_count + count,
                )
                finished[fingerprint] = haze
                self._save_state({"mosaics": finished})
            levels += [(finished[fingerprint], len(tiles))] if finished[fingerprint] is not None else []
        self._write_overviews({tiles[0].level for tiles in mosaics})
        self.job.runner.map("copy", self.mirror.copy_file, companions)
        for directory in self.mirror.source_directory.glob("Metadata/*/"):  # a CDB needs them even if empty
            with translate_os_errors(path := self.mirror.get_output_path(str(directory))):
                path.mkdir(parents=True, exist_ok=True)
        tile_count = sum(count for _, count in levels)
        haze = round(sum(level * count for level, count in levels) / tile_count, 4) if levels else None
        self._save_state({"mosaics": finished, "fingerprint": fingerprint_files(paths), "haze": haze})
        details = {
            "layout": self.tile_set.layout,
            "tiles": len(self.tile_set.tiles),
            "copied_tiles": copied_count,
        }
        return replace(result, status="done", haze=haze, details=details)

    def _dehaze_mosaic(self, tiles: Sequence[TileFile]) -> tuple[float | None, int]:
        """Write `tiles`. Return their haze level, and how many were copied."""
        job, settings = self.job, self.job.settings
        source = create_tile_source(str(self.mirror.source_directory), self.tile_set, tiles, settings.nodata)
        check_size(source.name, *source.profile.bounds.shape)
        check_auxiliary_inputs(settings, source.profile, is_entire_job=False)
        signatures = compute_input_signatures([*source.files, *list_auxiliary_files(settings)])
        dehazer = job.dehazer.select_device(len(tiles) * source.tile_size**2, job.runner)
        fingerprint = compute_job_fingerprint(dehazer, list(signatures.values()))
        has_layers = dehazer.has_field and (settings.match or settings.seamlines)
        layers = create_layers(source, [[source]], settings) if has_layers else []
        reserve = sum(Path(file).stat().st_size for file in source.files) * 2
        with job.open_work_directory(self.target.work_anchor, "tiles", fingerprint) as work:
            correction = correct_source(
                CorrectionPlan(source, dehazer, None, layers, fingerprint, reserve), work, job.runner
            )
            raster = correction.raster
            if correction.haze is not None and correction.haze < (settings.min_haze or 0):
                raster = replace(raster, strength=0)
            copied_count = self.mirror.write_tiles(source, tiles, raster.source, raster, job.runner)
            check_inputs_unchanged(signatures)
        return correction.haze, copied_count

    def _write_overviews(self, written_levels: set[int]) -> None:
        if self.tile_set.layout == "ortho4xp":  # its zoom levels are separate images
            return
        by_level = defaultdict(list)
        for tile in self.tile_set.tiles:
            by_level[tile.level].append(tile)
        for level in sorted(by_level, reverse=True):
            if level + 1 in by_level:
                self.mirror.write_overviews(
                    by_level[level], by_level[level + 1], level in written_levels, self.job.runner
                )

    def _estimate_cost(self, mosaics: Sequence[Sequence[TileFile]], input_bytes: int) -> dict[str, float]:
        pixel_count = sum(map(len, mosaics)) * self.tile_set.tile_size**2
        seconds = estimate_seconds(
            self.job.dehazer, pixel_count, 3, (4, 8, 16), pixel_count * _SECONDS_PER_GIGAPIXEL / 1e9
        )
        return {"expected_bytes": input_bytes, "expected_seconds": seconds}

    def _load_state(self, paths: Sequence[str]) -> dict[str, Any]:
        """Return {} if nothing can be skipped. Raises OutputError if the job would replace files of another origin."""
        mirror = self.mirror
        if mirror.output_directory.resolve() == mirror.source_directory.resolve():
            raise OutputError(f"{mirror.output_directory} is an input of this batch; choose another --out.")
        if self.job.settings.output.overwrite:
            return {}
        if self.state_path.exists():
            state = parse_versioned_json(
                self.state_path.read_bytes(),
                lambda fields, _: fields,
                name=self.state_path,
                max_version=FORMAT_VERSION,
                error_type=OutputError,
                remedy="add --overwrite",
            )
            if state.get("origin") == self.target.archive.identity:
                return state
        if existing := next(filter(Path.exists, map(mirror.get_output_path, paths)), None):
            raise OutputError(
                f"{existing} exists, and no batch made it from {mirror.source_directory}; "
                "add --overwrite to replace it."
            )
        return {}

    def _save_state(self, fields: dict[str, Any]) -> None:
        """The tiles are flushed first, so that a power failure cannot leave a finished state with empty tiles."""
        with translate_os_errors(self.state_path):
            self.state_path.parent.mkdir(parents=True, exist_ok=True)
            sync_tree(self.mirror.output_directory)
        write_atomically(
            self.state_path,
            dump_versioned_json({"origin": self.target.archive.identity, **fields}, FORMAT_VERSION),
            durable=True,
        )
