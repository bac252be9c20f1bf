"""Planning one mosaic's job: all checks and estimates that precede reading its pixels."""

import os
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tsdehaze.core.errors import OptionError, add_input_name
from tsdehaze.core.runner import Runner, get_cpu_count
from tsdehaze.dehaze.dehazer import Dehazer, check_value_range
from tsdehaze.dehaze.estimation.estimator import count_views
from tsdehaze.dehaze.estimation.saved_field import SavedField, create_field_profile, open_field
from tsdehaze.mosaic.layers import Layer
from tsdehaze.mosaic.seamline_export import check_seamline_output
from tsdehaze.outputs.geotiff.cog import plan_cog
from tsdehaze.outputs.registry import plan_output
from tsdehaze.outputs.writer import OutputWriter
from tsdehaze.pipeline.context import PathName
from tsdehaze.pipeline.correction import CorrectionPlan
from tsdehaze.pipeline.exposure import resolve_exposure
from tsdehaze.pipeline.feather import Feather, plan_feather
from tsdehaze.pipeline.inputs import check_auxiliary_inputs, list_auxiliary_files, open_input
from tsdehaze.pipeline.layers import create_layers
from tsdehaze.pipeline.mosaic_checks import check_inputs_visible, choose_resolution
from tsdehaze.pipeline.preflight import check_job_paths, resolve_output_path
from tsdehaze.pipeline.provenance import compute_job_fingerprint, warn_if_dehazed
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.geo.global_grid import compute_ground_resolution, get_global_extent
from tsdehaze.raster.geo.vector_file import check_has_pyogrio
from tsdehaze.raster.imagery import expand_inputs
from tsdehaze.raster.io.sidecars import SidecarIndex
from tsdehaze.raster.io.signature import Signature, compute_input_signatures, describe_contents, find_archive
from tsdehaze.raster.io.source import FileSource, Source
from tsdehaze.raster.io.vrt_sources import split_vrt
from tsdehaze.raster.mosaic import Mosaic, merge_sources
from tsdehaze.raster.products.cloud_mask import find_opaque_cloud
from tsdehaze.settings.output import choose_format

_STATISTICS_BYTES_PER_PIXEL = 0.7
# CPU seconds on a recent server: to read a raw gigabyte twice and apply a field, and to infer one window.
_SECONDS_PER_GIGABYTE = 7.0
_SECONDS_PER_WINDOW = {("field", "cpu"): 0.003, ("pixels", "cpu"): 1.5}


@dataclass(frozen=True)
class Plan:
    source: Source
    input_files: tuple[str, ...]
    dehazer: Dehazer
    output: OutputWriter
    saved_field: SavedField | None
    field_output: OutputWriter | None
    fingerprint: str
    warnings: tuple[str, ...]
    signatures: dict[str, Signature | None]
    layers: Sequence[Layer]  # empty if `source` is corrected as one image
    feather: Feather | None

    @property
    def work_qualifier(self) -> str:
        return self.fingerprint[:8] if self.output.is_shared else ""

    @property
    def pixel_count(self) -> int:
        """The number of pixels to read, which excludes the gaps of a mosaic."""
        return sum(chunk.area for chunk in self.source.list_chunks())

    def estimate_disk_usage(self) -> tuple[int, int]:
        """Return the minimum and the typical peak disk usage in bytes.

        Small input files indicate sparse or uniform imagery, which lowers both.
        """
        size_estimate, profile = self.output.estimate_size(), self.source.profile
        typical_bytes = (
            size_estimate.size + size_estimate.scratch + self.pixel_count * _STATISTICS_BYTES_PER_PIXEL
        )
        local_files = {Path(find_archive(file) or file) for file in self.input_files}
        input_bytes = sum(file.stat().st_size for file in local_files if file.is_file())
        compression_ratio = input_bytes / (self.pixel_count * profile.pixel_bytes)
        return int(typical_bytes * min(compression_ratio, 0.6)), int(
            typical_bytes * min(20 * compression_ratio, 1)
        )

    def create_correction_plan(self) -> CorrectionPlan:
        reserved_bytes = self.estimate_disk_usage()[1]
        # `self.fingerprint` includes paths and timestamps, on which the output's tags must not depend.
        fingerprint = compute_job_fingerprint(self.dehazer, describe_contents(self.signatures))
        return CorrectionPlan(
            self.source, self.dehazer, self.saved_field, self.layers, fingerprint, reserved_bytes
        )

    def create_summary(self) -> dict[str, object]:
        """Return the fields that --dry-run prints."""
        profile, dehazer, size_estimate = self.source.profile, self.dehazer, self.output.estimate_size()
        resolution = compute_ground_resolution(profile)
        scales = dehazer.choose_scales(get_global_extent(profile), resolution)
        seconds = estimate_seconds(
            dehazer, self.pixel_count, profile.pixel_bytes, scales, size_estimate.core_seconds
        )
        return {
            "size": f"{profile.width} x {profile.height} px, {len(profile.bands)} bands of {profile.dtype}",
            "colour_bands": [band + 1 for band in profile.colour_bands],
            "resolution_m": resolution and round(resolution, 3),
            "model": dehazer.model.name,
            "device": dehazer.model.device,
            "scales": sorted(scales),
            "format": self.output.format,
            "files_or_tiles": size_estimate.files,
            "expected_bytes": size_estimate.size,
            "peak_disk_bytes": max(self.estimate_disk_usage()[1], size_estimate.size),
            "expected_seconds": round(seconds, 1),
        }


def estimate_seconds(
    dehazer: Dehazer, pixel_count: int, pixel_bytes: int, scales: Collection[int], write_seconds: float
) -> float:
    """Estimate the wall time on this machine. `write_seconds` is the writer's CPU time."""
    window_count = sum(
        pixel_count / (dehazer.stride * scale) ** 2 * count_views(scale, scales) + 1 for scale in scales
    )
    network_seconds = window_count * _SECONDS_PER_WINDOW.get(
        (dehazer.model.model_type, dehazer.model.device), 0
    )
    core_count = min(dehazer.settings.threads or get_cpu_count(), get_cpu_count())
    return (
        network_seconds + pixel_count * pixel_bytes / 1e9 * _SECONDS_PER_GIGABYTE + write_seconds
    ) / core_count


def plan_job(inputs: Sequence[PathName], out: PathName, dehazer: Dehazer, runner: Runner) -> Plan:
    settings = dehazer.settings
    if not inputs:
        raise OptionError("There is nothing to dehaze; name at least one input.")
    sources = [open_input(name, settings) for name in expand_inputs([os.fspath(name) for name in inputs])]
    path = resolve_output_path(out)
    source = merge_sources(sources, choose_resolution(sources, path, settings.output))
    for input_source in sources:
        check_value_range(input_source.name, input_source.profile, settings)
    profile = source.profile
    input_files = tuple(dict.fromkeys(file for input_source in sources for file in input_source.files))
    check_job_paths(
        settings,
        input_files,
        output=path,
        output_directory=None if choose_format(path, settings.output).suffixes else path,
    )
    signatures = compute_input_signatures(
        SidecarIndex().add_sidecars([*input_files, *list_auxiliary_files(settings)])
    )
    if settings.save_seamlines:
        check_has_pyogrio("--save-seamlines")
        check_seamline_output(settings.save_seamlines, profile)
    field_output = None
    if settings.save_field:
        field_output = plan_cog(
            settings.save_field, create_field_profile(profile), {}, overwrite=settings.output.overwrite
        )
    repeat_warnings = tuple(
        warning
        for input_source in sources
        for warning in warn_if_dehazed(input_source.name, input_source.profile)
    )
    with add_input_name(source.name):
        auxiliary_warnings = check_auxiliary_inputs(settings, profile, is_entire_job=True)
    saved_field = open_field(settings.field, profile) if settings.field else None
    selects_pixels = settings.composite != "last" or settings.cloud_mask
    has_cloud_flags = any(find_opaque_cloud(input_source) for input_source in sources)
    if isinstance(source, Mosaic) and not (selects_pixels or has_cloud_flags):
        check_inputs_visible(source, sources)
    parts = [split_vrt(item) if type(item) is FileSource else [item] for item in sources]
    if saved_field:
        has_layers = bool(saved_field.acquisitions or selects_pixels)
    else:
        has_layers = dehazer.has_field and bool(
            sum(map(len, parts)) > 1
            or selects_pixels
            or has_cloud_flags
            or settings.match
            or settings.seamlines
        )
    with add_input_name(source.name):
        layers = create_layers(source, parts, settings) if has_layers else []
        feather = plan_feather(source, layers, path, settings)
        output_profile = feather.create_profile(profile) if feather else profile
        output = plan_output(
            path, output_profile, settings.output, Coverage.from_rects(profile, source.list_chunks())
        )
    if not settings.dry_run:
        dehazer = resolve_exposure(dehazer, sources, runner)
    return Plan(
        source,
        input_files,
        dehazer.select_device(profile.bounds.area, runner),
        output,
        saved_field,
        field_output,
        compute_job_fingerprint(
            dehazer, [signature or secrets.token_hex(8) for signature in signatures.values()]
        ),
        source.warnings + repeat_warnings + auxiliary_warnings,
        signatures,
        layers,
        feather,
    )
