"""The preview of a batch: a map of the files, and a thumbnail before and after for each."""

import json
from collections.abc import Sequence
from functools import partial
from os.path import commonprefix
from pathlib import Path

import cv2
import numpy as np

from tsdehaze.core.errors import InputError
from tsdehaze.core.runner import Runner
from tsdehaze.pipeline.inputs import open_input
from tsdehaze.pipeline.look import apply_look
from tsdehaze.pipeline.provenance import SETTINGS_TAG
from tsdehaze.pipeline.report import Result, describe_counts
from tsdehaze.preview.coordinates import MAP_SIZE, compute_outline, project_outlines
from tsdehaze.preview.data import compute_reduction_factor, convert_to_rgba
from tsdehaze.preview.markup import (
    apply_colour_map,
    encode_data_uri,
    render_legend,
    render_viewer,
    write_html,
)
from tsdehaze.raster.imagery import is_raster_name
from tsdehaze.raster.io.source import FileSource, open_source
from tsdehaze.raster.sampling import estimate_value_range, get_default_value_range
from tsdehaze.raster.value_range import ValueRange
from tsdehaze.settings.job import Settings

_SORT_ORDERS = {
    "worst": "Worst first",
    "clearest": "Clearest first",
    "name": "By name",
    "slowest": "Slowest first",
}


def write_gallery(
    path: Path, title: str, results: Sequence[Result], settings: Settings, runner: Runner
) -> None:
    thumbnail_size = 160 if len(results) <= 2000 else 96
    previews = runner.map("preview", partial(_preview_file, settings, thumbnail_size), results)
    footprint_map = project_outlines([outline for _, outline in previews])
    footprints = footprint_map.points if footprint_map else [None] * len(results)
    results = [result.redact() for result in results]
    common_prefix = commonprefix([result.input for result in results])  # noqa: RUF071 (truncated to a directory below)
    prefix_length = max(common_prefix.rfind("/"), common_prefix.rfind("\\")) + 1
    rows = [
        {
            "name": result.input[prefix_length:],
            "status": result.status,
            "haze": result.haze,
            "seconds": result.seconds,
            "note": result.error or " ".join(result.warnings),
            "images": thumbnails,
            "footprint": footprint,
            "colour": None if result.haze is None else _get_haze_colour(result.haze),
        }
        for result, (thumbnails, _), footprint in zip(results, previews, footprints, strict=True)
    ]
    sort_options = "".join(f'<option value="{key}">{text}</option>' for key, text in _SORT_ORDERS.items())
    body = f"""
<p class="summary">{describe_counts(results)}. Each pair is before and after.</p>
{_render_map() if footprint_map else ""}
<div class="controls">
<select id="order" aria-label="Order">{sort_options}</select>
<input id="filter" type="search" placeholder="Filter by name or status" aria-label="Filter">
<button id="previous">Previous</button><span id="position"></span><button id="next">Next</button>
</div>
<div id="cards"></div>"""
    write_html(path, title, body, "gallery.js", {"files": rows, "map": footprint_map and footprint_map.grid})


def _get_haze_colour(haze: float) -> str:
    return "#" + apply_colour_map(np.array([[haze]]))[0, 0, :3].tobytes().hex()


def _render_map() -> str:
    layer = (
        f'<svg id="footprints" viewBox="0 0 {MAP_SIZE[0]} {MAP_SIZE[1]}" role="img" aria-label="Map"></svg>'
    )
    controls = f"""<select id="colouring" aria-label="Colouring">
<option value="haze">Colour by haze</option><option value="status">Colour by status</option></select>
<div id="haze-legend">{render_legend()}</div><div id="status-legend"></div>"""
    return render_viewer(layer, MAP_SIZE, MAP_SIZE[0], controls)


def _preview_file(
    settings: Settings, thumbnail_size: int, result: Result
) -> tuple[list[str], np.ndarray | None]:
    """Return the thumbnails, and the input's outline if it is georeferenced."""
    try:
        source = open_input(result.input, settings)
    except InputError:
        return [], None
    return _create_thumbnails(source, settings, thumbnail_size, result), compute_outline(source.profile)


def _create_thumbnails(
    before: FileSource, settings: Settings, thumbnail_size: int, result: Result
) -> list[str]:
    """Return data URIs of the input and, if it is one file, the output."""
    try:
        if result.status == "failed" or not result.output.endswith(".tif"):
            sources = [before]
            if result.status != "failed" and is_raster_name(result.output):
                sources.append(open_source(result.output))
            return [
                _encode_thumbnail(source, estimate_value_range(source), settings, thumbnail_size)
                for source in sources
            ]
        after = open_source(
            result.output,
            bands=None if settings.output.rgb8 else [band + 1 for band in before.profile.colour_bands],
        )
        value_range = ValueRange(*json.loads(after.profile.tags[""][SETTINGS_TAG])["range"])
        after_value_range = get_default_value_range(after.profile) if settings.output.rgb8 else None
        return [
            _encode_thumbnail(before, value_range, settings, thumbnail_size),
            _encode_thumbnail(after, after_value_range or value_range, settings, thumbnail_size),
        ]
    except InputError:
        return []


def _encode_thumbnail(
    source: FileSource, value_range: ValueRange, settings: Settings, thumbnail_size: int
) -> str:
    block = source.read_decimated(compute_reduction_factor(source.profile.bounds, 4 * thumbnail_size))
    image = convert_to_rgba(block, apply_look(source.profile, value_range, settings))
    scale = min(thumbnail_size / max(image.shape[:2]), 1)
    size = [max(round(length * scale), 1) for length in image.shape[1::-1]]
    return encode_data_uri(cv2.resize(image, size, interpolation=cv2.INTER_AREA), 70)
