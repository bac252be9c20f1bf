"""Product readers: calibration, containers, band files and invalid deliveries."""

import shutil
from functools import partial

import numpy as np
import pytest

from tests.products import (
    GRID,
    make_reflectance,
    write_dimap,
    write_landsat,
    write_maxar,
    write_planet,
    write_sentinel2,
)
from tests.rasters import make_hazy_image, make_offset_profile, write_raster
from tsdehaze.core.errors import InputError
from tsdehaze.raster.imagery import expand_inputs, open_imagery
from tsdehaze.raster.products.cloud_mask import find_opaque_cloud

REFLECTANCE = make_reflectance()
# Each builder, with the reflectance of one count of the product.
BUILDERS = {
    "sentinel2_l2a": (write_sentinel2, 1e-4),
    "sentinel2_l1c": (partial(write_sentinel2, level="1C"), 1e-4),
    "sentinel2_without_offset": (partial(write_sentinel2, level="1C", offset=0), 1e-4),
    "landsat8_l2": (write_landsat, 1e-4),
    "landsat9_l1": (partial(write_landsat, spacecraft=9, level=1), 1e-4),
    "landsat5_l1": (partial(write_landsat, spacecraft=5, level=1), 2e-3),
    "landsat5_l2": (partial(write_landsat, spacecraft=5), 1e-4),
    "planet_reflectance": (write_planet, 1e-4),
    "planet_radiance": (partial(write_planet, is_radiance=True), 1e-4),
    "dimap_basic": (write_dimap, 4e-4),
    "dimap_reflectance": (partial(write_dimap, processing="REFLECTANCE"), 1e-4),
    "maxar": (write_maxar, 1.4e-3),
    "maxar_acomp": (partial(write_maxar, enhancement="ACOMP"), 1e-4),
}


def read_colour(source):
    """Return (band, row, column) red, green and blue, and the valid mask."""
    pixels, valid = source.read(source.profile.bounds)
    return pixels[..., source.profile.colour_bands].transpose(2, 0, 1), valid


def create_archive(directory, archive_format):
    return shutil.make_archive(str(directory), archive_format, directory.parent, directory.name)


@pytest.mark.parametrize("name", BUILDERS)
def test_product_is_read_as_georeferenced_reflectance_with_its_fill(name, tmp_path):
    (build, step), reflectance = BUILDERS[name], REFLECTANCE.copy()
    reflectance[:, :10, :20] = np.nan
    source = open_imagery(build(tmp_path, reflectance))
    colour, valid = read_colour(source)
    assert (valid == ~np.isnan(reflectance[0])).all()
    assert np.abs(colour / 1e4 - reflectance)[:, valid].max() <= step / 2 + 1e-4
    assert source.profile.georeference.crs == GRID["crs"]
    assert source.profile.georeference.transform.almost_equals(GRID["transform"])


@pytest.mark.parametrize(
    ("build", "archive_format", "metadata_pattern"),
    [
        (write_sentinel2, "zip", "MTD_*.xml"),
        (write_landsat, "tar", "*_MTL.txt"),
        (write_landsat, "gztar", "*_MTL.txt"),
        (write_planet, "zip", "*_SR_clip.tif"),
        (write_dimap, "zip", "*/DIM_*.XML"),
        (write_maxar, "zip", "*.TIL"),
        (write_maxar, "tar", "*.IMD"),
    ],
)
def test_directory_archive_and_metadata_file_give_the_same_pixels(
    build, archive_format, metadata_pattern, tmp_path
):
    directory = build(tmp_path / "my downloads", REFLECTANCE)
    expected, _ = read_colour(open_imagery(directory))
    assert (read_colour(open_imagery(next(directory.glob(metadata_pattern))))[0] == expected).all()
    archive = create_archive(directory, archive_format)
    shutil.rmtree(directory)
    assert (read_colour(open_imagery(archive))[0] == expected).all()
    assert [str(path) for path in directory.parent.iterdir()] == [archive]


def test_display_product_keeps_its_values(tmp_path):
    source = open_imagery(write_dimap(tmp_path, REFLECTANCE, processing="DISPLAY"))
    assert source.profile.dtype == "uint8"
    assert (read_colour(source)[0] == np.round(REFLECTANCE * 1e4) // 10).all()


@pytest.mark.parametrize("name", ["sentinel2_l2a", "sentinel2_l1c", "landsat8_l2", "planet_reflectance"])
def test_only_bright_flagged_pixels_are_opaque_cloud(name, tmp_path):
    reflectance, flags = REFLECTANCE.copy(), np.zeros((96, 96), bool)
    flags[:48] = True
    reflectance[:, :48, :36] = 0.6  # cloud
    reflectance[:, :48, 36:] += 0.06  # haze that the provider flags as cloud
    reflectance[:, 72:] = 0.6  # snow
    source = open_imagery(BUILDERS[name][0](tmp_path, reflectance, flags))
    mask = find_opaque_cloud(source).compute_mask(source.profile.bounds)
    assert mask[:46, :36].all()
    assert not mask[:, 42:].any()
    assert not mask[50:].any()


@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (write_sentinel2, "**/*B03*"),
        (write_landsat, "*B2.TIF"),
        (write_dimap, "*/*R2C1.TIF"),
        (write_maxar, "*R2C1*"),
    ],
)
def test_missing_image_file_is_named(build, pattern, tmp_path):
    directory = build(tmp_path, REFLECTANCE)
    (missing := next(directory.glob(pattern))).unlink()
    with pytest.raises(InputError, match=f"{missing.name} is missing"):
        open_imagery(directory)


@pytest.mark.parametrize(
    ("build", "pattern"),
    [(write_sentinel2, "MTD*"), (write_landsat, "*MTL.txt"), (write_dimap, "*/DIM*"), (write_maxar, "*.IMD")],
)
def test_truncated_metadata_is_named(build, pattern, tmp_path):
    path = next(build(tmp_path, REFLECTANCE).glob(pattern))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=f"{path.stem}.* cannot be read as a product"):
        open_imagery(path.parent)


def test_truncated_archive_is_reported(tmp_path):
    archive = create_archive(write_landsat(tmp_path, REFLECTANCE), "zip")
    with open(archive, "r+b") as file:  # noqa: PTH123
        file.truncate(5000)
    with pytest.raises(InputError, match="download is complete"):
        open_imagery(archive)


def test_zip_opens_only_with_one_raster(tmp_path):
    write_raster(tmp_path / "sheet/a.tif", pixels := make_hazy_image(40))
    (tmp_path / "sheet/licence.txt").write_text("text")
    assert (read_colour(open_imagery(create_archive(tmp_path / "sheet", "zip")))[0] == pixels).all()
    write_raster(tmp_path / "sheet/b.tif", pixels)
    with pytest.raises(InputError, match=r"2 rasters; give one as /vsizip/.*a\.tif"):
        open_imagery(create_archive(tmp_path / "sheet", "zip"))


def test_panchromatic_half_of_a_bundle_is_omitted(tmp_path):
    volume = write_dimap(tmp_path, REFLECTANCE)
    (volume / "IMG_PHR1A_P_002").mkdir()
    (volume / "IMG_PHR1A_P_002/DIM_PHR1A_P_202304051000000_ORT_2.XML").write_text("<Dimap_Document/>")
    assert len(open_imagery(volume).profile.colour_bands) == 3


@pytest.mark.parametrize(
    "names",
    [
        ("B04.tif", "B03.tif", "B02.tif"),
        ("red.tif", "green.tif", "blue.tif"),
        ("LT05_x_B3.TIF", "LT05_x_B2.TIF", "LT05_x_B1.TIF"),
        ("x_sr_band4.tif", "x_sr_band3.tif", "x_sr_band2.tif"),
    ],
)
def test_band_files_are_one_image_in_any_order(names, tmp_path):
    pixels = (REFLECTANCE * 1e4).astype(np.uint16)
    paths = [
        str(write_raster(tmp_path / name, plane[None])) for name, plane in zip(names, pixels, strict=True)
    ]
    (image,) = expand_inputs(sorted(paths))
    assert (read_colour(open_imagery(image))[0] == pixels).all()


def test_band_files_of_a_product_are_calibrated_by_it(tmp_path):
    directory = write_sentinel2(tmp_path, REFLECTANCE)
    (image,) = expand_inputs([str(path) for path in directory.rglob("*.jp2")])
    assert (read_colour(open_imagery(image))[0] == read_colour(open_imagery(directory))[0]).all()


def test_adjacent_sheets_with_band_names_stay_separate(tmp_path):
    paths = [
        str(
            write_raster(
                tmp_path / f"B{number}.tif", make_hazy_image(20)[:1], **make_offset_profile(0, 20 * number)
            )
        )
        for number in (2, 3, 4)
    ]
    assert expand_inputs(paths) == paths


def test_real_landsat_metadata_gives_the_same_pixels_in_each_syntax(sample_data):
    paths = sorted(sample_data.glob("products/landsat8_c2_l2/*_MTL.*"))
    first, *others = (read_colour(open_imagery(path))[0] for path in paths)
    assert len(others) == 2
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize(("level", "offset"), [("1C", 0), ("2A", 1000)])
def test_real_sentinel2_metadata_locates_bands_and_offset(level, offset, sample_data, tmp_path):
    metadata = next(sample_data.glob(f"products/sentinel2_metadata/*/MTD_MSIL{level}.xml"))
    shutil.copy(metadata, tmp_path)
    names = [
        line.split(">")[1].split("<")[0]
        for line in metadata.read_text().splitlines()
        if "<IMAGE_FILE>" in line
    ]
    for band, value in (("B04", 400), ("B03", 700), ("B02", 300)):
        name = next(name for name in names if name.endswith((band, f"{band}_10m")))
        write_raster(tmp_path / f"{name}.jp2", np.full((1, 8, 8), value + offset, np.uint16))
    assert read_colour(open_imagery(tmp_path))[0][:, 0, 0].tolist() == [400, 700, 300]
