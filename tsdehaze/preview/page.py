"""The preview of one mosaic."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from tsdehaze.core.redaction import redact_path, redact_secrets
from tsdehaze.pipeline.provenance import HAZE_TAG, SETTINGS_TAG
from tsdehaze.preview.acquisitions import render_acquisition_table, render_seamlines
from tsdehaze.preview.coordinates import describe_georeference
from tsdehaze.preview.data import Crop, PreviewData, compute_reduction_factor
from tsdehaze.preview.markup import (
    apply_colour_map,
    encode_data_uri,
    render_legend,
    render_viewer,
    write_html,
)
from tsdehaze.raster.geo.global_grid import compute_ground_resolution
from tsdehaze.raster.profile import RasterProfile


def write_page(
    path: Path,
    name: str,
    profile: RasterProfile,
    preview_data: PreviewData,
    notes: Sequence[str],
    acquisitions: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`profile` is that of the output, including its tags. `acquisitions` are the report's entries."""
    tags = dict(profile.tags.get("", {}))
    settings = json.loads(tags.pop(SETTINGS_TAG))
    resolution = compute_ground_resolution(profile)
    fields = {
        "Size": f"{profile.width:,} x {profile.height:,} px, {len(profile.bands)} x {profile.dtype}",
        "Ground resolution": f"{resolution:.3g} m" if resolution else "unknown",
        "Haze level": tags.pop(HAZE_TAG, "not measured"),
        "Clipped pixels": f"{preview_data.clipped[0]:.2%} before, {preview_data.clipped[1]:.2%} after",
    }
    crops = "".join(
        f"<section><h2>{crop.title}, at 100%</h2>{_render_slider(crop)}"
        f"<p>From row {crop.rect.top:,}, column {crop.rect.left:,}.</p></section>"
        for crop in preview_data.crops
    )
    body = f"""
<p class="summary">{" &middot; ".join(f"{key}: <b>{escape(value)}</b>" for key, value in fields.items())}</p>
{"".join(f'<p class="note">{escape(redact_secrets(note))}</p>' for note in notes)}
{_render_overview(preview_data, profile)}
{render_acquisition_table(acquisitions) if len(acquisitions) > 1 else ""}
<div class="columns">{crops}{_render_haze_map(preview_data)}
<section><h2>Histograms</h2>
{_render_histogram("Before", preview_data, 0)}{_render_histogram("After", preview_data, 1)}</section>
<section><h2>Settings</h2>{_render_table(settings)}</section>
<section><h2>Tags</h2>{_render_table(tags)}</section>
</div>"""
    write_html(path, Path(redact_path(name)).name, body, "page.js", describe_georeference(profile))


def _compute_display_width(image: np.ndarray, width: int, height: int) -> int:
    return max(min(width, height * image.shape[1] // image.shape[0]), 64)


def _render_overview(preview_data: PreviewData, profile: RasterProfile) -> str:
    factor, size = compute_reduction_factor(profile.bounds), (profile.width, profile.height)
    extent, svg = profile.bounds.scale_down(factor).scale_up(factor), f'svg viewBox="0 0 {size[0]} {size[1]}"'
    before, after = (
        f'<image width="{extent.width}" height="{extent.height}" preserveAspectRatio="none" '
        f'href="{encode_data_uri(image, 88)}"/>'
        for image in preview_data.overview
    )
    overlay = "".join(
        f'<rect x="{rect.left}" y="{rect.top}" width="{rect.width}" height="{rect.height}"/>'
        for rect in (crop.rect for crop in preview_data.crops)
    )
    if preview_data.acquisition_map:
        overlay += render_seamlines(*preview_data.acquisition_map)
    label = "Seamlines and crops" if preview_data.acquisition_map else "Crops"
    layers = f"""<{svg} role="img" aria-label="After">{after}</svg>
<{svg} role="img" aria-label="Before" class="before">{before}</svg>
<{svg} id="overlay">{overlay}</svg><span class="left">Before</span><span class="right">After</span>"""
    controls = (
        f'{_render_cut_input(50)}<label><input id="show-overlay" type="checkbox" checked> {label}</label>'
    )
    return render_viewer(layers, size, _compute_display_width(preview_data.haze, 1200, 760), controls)


def _render_cut_input(percent: int) -> str:
    label = "Fraction of the image shown before dehazing"
    return f'<input type="range" min="0" max="100" step="0.5" value="{percent}" aria-label="{label}">'


def _render_slider(crop: Crop) -> str:
    return f"""<div class="slider" style="max-width: {crop.rect.width}px; --cut: {crop.cut}%">
<img alt="After" src="{encode_data_uri(crop.pair.after)}">
<img alt="Before" class="before" src="{encode_data_uri(crop.pair.before)}">
<span class="left">Before</span><span class="right">After</span>
{_render_cut_input(crop.cut)}
</div>"""


def _render_haze_map(preview_data: PreviewData) -> str:
    title = "Haze opacity" if preview_data.has_field else "Change, as a fraction of the value range"
    width = _compute_display_width(preview_data.haze, 512, 512)
    return f"""<section><h2>{title}</h2>
<img alt="Haze map" style="width: {width}px" src="{encode_data_uri(apply_colour_map(preview_data.haze), 85)}">
{render_legend()}</section>"""


def _render_histogram(title: str, preview_data: PreviewData, index: int) -> str:
    max_count = max(preview_data.histograms[..., 1:-1].max(), 1)
    lines = "".join(
        f'<polyline stroke="{colour}" points="'
        + " ".join(f"{level},{90 - 88 * min(count / max_count, 1):.1f}" for level, count in enumerate(counts))
        + '"/>'
        for colour, counts in zip(("#d33", "#2a2", "#36e"), preview_data.histograms[index], strict=True)
    )
    ticks = f'<div class="ticks"><span>black</span><b>{title}</b><span>white</span></div>'
    attributes = f'class="histogram" viewBox="0 0 255 90" role="img" aria-label="Histogram {title.lower()}"'
    return f"<svg {attributes}>{lines}</svg>{ticks}"


def _render_table(items: Mapping[str, object]) -> str:
    texts = {key: redact_secrets(str(value))[:500] for key, value in items.items()}
    rows = "".join(f"<tr><th>{escape(key)}</th><td>{escape(text)}</td></tr>" for key, text in texts.items())
    return f"<table>{rows}</table>"
