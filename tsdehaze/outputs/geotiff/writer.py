"""A single GeoTIFF, optionally reprojected or converted to 8-bit RGB."""

from dataclasses import dataclass
from pathlib import Path

from tsdehaze.core.runner import Runner
from tsdehaze.core.work_directory import WorkDirectory
from tsdehaze.outputs.geotiff.cog import plan_cog
from tsdehaze.outputs.transform import OutputTransform, plan_transform
from tsdehaze.outputs.writer import OutputWriter, SizeEstimate
from tsdehaze.raster.coverage import Coverage
from tsdehaze.raster.profile import Raster, RasterProfile
from tsdehaze.settings.output import OutputOptions


@dataclass(frozen=True)
class GeoTiffWriter:
    path: Path
    format: str
    output_transform: OutputTransform
    file_writer: OutputWriter
    is_shared: bool = False

    def estimate_size(self) -> SizeEstimate:
        size_estimate = self.file_writer.estimate_size()
        return size_estimate._replace(
            core_seconds=size_estimate.core_seconds + self.output_transform.estimate_warp_seconds()
        )

    def write(self, raster: Raster, work: WorkDirectory, runner: Runner) -> dict[str, object]:
        report_fields = self.output_transform.report_datum_accuracy(raster.profile)
        return self.file_writer.write(self.output_transform.apply_to(raster), work, runner) | report_fields


def plan_geotiff(
    path: Path,
    name: str,
    profile: RasterProfile,
    options: OutputOptions,
    coverage: Coverage,
    *,
    has_overviews: bool,
) -> OutputWriter:
    output_transform = plan_transform(
        profile, options.dst_crs, options.parse_pixel_size(), options.rgb8, coverage
    )
    file_writer = plan_cog(
        path,
        output_transform.profile,
        options.co,
        overwrite=options.overwrite,
        has_overviews=has_overviews,
        coverage=output_transform.coverage,
    )
    return GeoTiffWriter(path, name, output_transform, file_writer)
