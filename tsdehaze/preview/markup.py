"""The HTML template of a self-contained page, and its embedded images."""

import base64
import hashlib
import json
from html import escape
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

from tsdehaze.core.redaction import redact_secrets
from tsdehaze.core.version import VERSION
from tsdehaze.pipeline.documents import PREVIEW_MARK, write_document

_COLOUR_MAP_MAX = 0.8  # fixed, so that the maps of different files can be compared


def encode_data_uri(rgba: np.ndarray, quality: int | None = None) -> str:
    """Encode `rgba` as PNG or, with a `quality`, as JPEG or WebP."""
    pixels = cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGRA)
    codec = "png" if quality is None else "jpeg" if rgba[..., 3].min() == 255 else "webp"
    options = {
        "png": [],
        "jpeg": [cv2.IMWRITE_JPEG_QUALITY, quality],
        "webp": [cv2.IMWRITE_WEBP_QUALITY, quality],
    }[codec]
    data = cv2.imencode(f".{codec}", pixels[..., :3] if codec == "jpeg" else pixels, options)[1]  # type: ignore[arg-type]
    return f"data:image/{codec};base64,{base64.b64encode(data.tobytes()).decode()}"


def apply_colour_map(values: np.ndarray) -> np.ndarray:
    """Return an RGBA image of haze opacities, transparent at NaN."""
    levels = (np.nan_to_num(values) * (255 / _COLOUR_MAP_MAX)).clip(0, 255).astype(np.uint8)
    image = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS), cv2.COLOR_BGR2RGBA)
    image[..., 3] = np.isfinite(values) * 255
    return image


def render_legend() -> str:
    image = encode_data_uri(apply_colour_map(np.linspace(0, _COLOUR_MAP_MAX, 256)[None]))
    ticks = "".join(f"<span>{tick:.1f}</span>" for tick in np.linspace(0, _COLOUR_MAP_MAX, 5))
    return f'<img alt="Legend" class="legend" src="{image}"><div class="ticks">{ticks}</div>'


def render_viewer(layers: str, size: tuple[int, int], display_width: int, controls: str) -> str:
    """Return the element that viewer.js pans and zooms. `layers` are SVGs whose viewBox has `size` (width, height)."""
    return f"""<div class="viewer">
<div class="viewport" tabindex="0" style="max-width: {display_width}px; aspect-ratio: {size[0]} / {size[1]}">
{layers}</div>
<div class="controls"><button value="+" aria-label="Zoom in">+</button>
<button value="-" aria-label="Zoom out">&minus;</button><button value="0">Fit</button>{controls}</div>
<output>Drag to pan, and scroll to zoom.</output></div>"""


def write_html(path: Path, title: str, body: str, script: str, data: object) -> None:
    """`body` is HTML with user text escaped. `script` names a file in this package, which reads `data`."""
    title = redact_secrets(title)
    style, *scripts = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("style.css", "viewer.js", script)
    )
    code, text = (
        "".join(scripts),
        json.dumps(data).replace("<", "\\u003c"),
    )  # no text can end the script element
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    page = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="{PREVIEW_MARK} {VERSION}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title>
<style>{style}</style>
<body>
<h1>{escape(title)}</h1>
{body}
<script id="data" type="application/json">{text}</script>
<script>{code}</script>
</body>
</html>
"""
    write_document(path, page)
