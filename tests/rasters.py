"""Generators, writers and readers of small test rasters."""

import cv2
import numpy as np
import rasterio
from affine import Affine
from rasterio.enums import ColorInterp

UTM = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 500_000, 0, -0.5, 5_500_000)}


def make_smooth_noise(height, width, period, rng):
    """Values from 0 to 1 that change over about `period` pixels."""
    coarse = rng.random((height // period + 3, width // period + 3), np.float32)
    noise = cv2.resize(coarse, None, fx=period, fy=period, interpolation=cv2.INTER_CUBIC)
    return noise[period : period + height, period : period + width].clip(0, 1)


def make_clear_image(height, width=None, seed=0):
    """A clear uint8 landscape of fields, texture and small shadows, as (band, row, column)."""
    width, rng = width or height, np.random.default_rng(seed)
    crops = np.array(
        [(70, 100, 50), (150, 135, 95), (45, 70, 40), (125, 120, 115), (170, 160, 140)], np.float32
    )
    fields = rng.integers(len(crops), size=(height // 40 + 1, width // 56 + 1))
    colour = crops.T[:, fields.repeat(40, axis=0).repeat(56, axis=1)[:height, :width]]
    light = (
        0.6 + 0.5 * make_smooth_noise(height, width, 3, rng) + 0.3 * make_smooth_noise(height, width, 17, rng)
    )
    shadow = np.where(make_smooth_noise(height, width, 5, rng) < 0.2, 0.15, 1).astype(np.float32)
    return (colour * light * shadow).round().clip(5, 250).astype(np.uint8)


def add_haze(clear, transmission=0.6, airlight=0.8):
    return (clear * transmission + 255 * airlight * (1 - transmission)).round().astype(np.uint8)


def make_hazy_image(height, width=None, seed=0):
    return add_haze(make_clear_image(height, width, seed))


def write_raster(path, pixels, *, mask=None, roles=None, tags=None, edit=None, **profile):
    """Write (band, row, column) pixels, by default as a GeoTIFF in UTM. `edit` is given the open dataset."""
    count, height, width = pixels.shape
    profile = {"driver": "GTiff", "dtype": pixels.dtype.name, **UTM, **profile}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", count=count, height=height, width=width, **profile) as dataset:
        if roles:
            dataset.colorinterp = [ColorInterp[role] for role in roles]
        dataset.write(pixels)
        if mask is not None:
            dataset.write_mask(mask)
        dataset.update_tags(**(tags or {}))
        if edit:
            edit(dataset)
    return path


def make_offset_profile(top, left, transform=UTM["transform"]):
    """Return the profile of a raster whose corner is at pixel (`top`, `left`) of `transform`."""
    return {"transform": transform @ Affine.translation(left, top)}


def read_pixels(path, **options):
    with rasterio.open(path, **options) as dataset:
        return dataset.read()


def read_valid_mask(path, **options):
    with rasterio.open(path, **options) as dataset:
        return dataset.dataset_mask() > 0


def compute_abs_difference(first, second):
    return np.abs(first.astype(np.float64) - second)


def compute_psnr(first, second):
    return 10 * np.log10(255**2 / max(np.mean(compute_abs_difference(first, second) ** 2), 1e-9))


def write_vrt(path, height, width, sheets=(), *, count=3, nodata=None):
    """Write a uint8 VRT in UTM from (file, top, left) `sheets`."""
    shapes = {}
    for file in {sheet[0] for sheet in sheets}:
        with rasterio.open(file) as dataset:
            shapes[file] = f'xSize="{dataset.width}" ySize="{dataset.height}"'
    bands = ""
    for band in range(1, count + 1):
        bands += f'<VRTRasterBand dataType="Byte" band="{band}">'
        bands += f"<ColorInterp>{('Red', 'Green', 'Blue')[band % 3 - 1]}</ColorInterp>"
        bands += "" if nodata is None else f"<NoDataValue>{nodata}</NoDataValue>"
        for file, top, left in sheets:
            bands += f"<SimpleSource><SourceFilename>{file}</SourceFilename><SourceBand>{band}</SourceBand>"
            bands += f'<SrcRect xOff="0" yOff="0" {shapes[file]}/>'
            bands += f'<DstRect xOff="{left}" yOff="{top}" {shapes[file]}/></SimpleSource>'
        bands += "</VRTRasterBand>"
    geotransform = ",".join(map(str, UTM["transform"].to_gdal()))
    georeference = f"<SRS>{UTM['crs']}</SRS><GeoTransform>{geotransform}</GeoTransform>"
    path.write_text(
        f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">{georeference}{bands}</VRTDataset>'
    )
    return path
