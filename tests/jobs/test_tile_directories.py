"""Tile directories as inputs, references and mirrored outputs."""

import math
import shutil

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image

from tests.rasters import compute_abs_difference, make_clear_image, make_hazy_image, read_pixels, write_raster
from tsdehaze import dehaze_batch, dehaze_file, validate
from tsdehaze.core.errors import InputError, OptionError, OutputError
from tsdehaze.outputs.formats.cdb import Scheme as CdbScheme
from tsdehaze.outputs.tiling.grids import Tile
from tsdehaze.raster.imagery import open_imagery
from tsdehaze.raster.tiles.layouts import match_tile_path
from tsdehaze.raster.tiles.tile_set import TileSet

SIZE, ZOOM, ROW, COLUMN = 64, 16, 22_324, 35_496
HAZY = make_hazy_image(4 * SIZE)
PIXEL = 2 * math.pi * 6378137 / 2**ZOOM / SIZE
MERCATOR = {
    "crs": "EPSG:3857",
    "transform": Affine.scale(PIXEL, -PIXEL)
    @ Affine.translation((COLUMN - 2 ** (ZOOM - 1)) * SIZE, (ROW - 2 ** (ZOOM - 1)) * SIZE),
}


def format_name(layout, zoom, row, column):
    if layout == "ortho4xp":
        return f"+40+010/+49+015/BI_{zoom + 4}/{row * 16}_{column * 16}_BI{zoom + 4}"
    return f"{zoom}/{column}/{2**zoom - 1 - row if layout == 'tms' else row}"


def write_tiles(root, pixels, layout="xyz", suffix=".png", zoom=ZOOM, size=SIZE):
    for row, column in np.ndindex(pixels.shape[1] // size, pixels.shape[2] // size):
        position = (ROW >> ZOOM - zoom) + row, (COLUMN >> ZOOM - zoom) + column
        path = root / (format_name(layout, zoom, *position) + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        tile = pixels[:, row * size : (row + 1) * size, column * size : (column + 1) * size]
        Image.fromarray(tile.transpose(1, 2, 0)).save(path, quality=95)
    return root


def read_tiles(root):
    source = open_imagery(root)
    return source.read(source.profile.bounds).pixels[..., :3].transpose(2, 0, 1)


def read_files(root):
    return {
        path.relative_to(root): path.read_bytes()
        for path in root.glob("[!.]*/**/*.*")
        if "ExtMetadata" not in path.parts
    }


def halve_image(pixels):
    return pixels.reshape(3, pixels.shape[1] // 2, 2, -1, 2).mean(axis=(2, 4)).round().astype(np.uint8)


@pytest.fixture(scope="module")
def mosaic_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mosaic")
    dehaze_file(write_raster(directory / "in.tif", HAZY, **MERCATOR), directory / "out.tif")
    return read_pixels(directory / "out.tif")


@pytest.mark.parametrize("layout", ["xyz", "tms"])
def test_run_and_batch_give_the_result_of_the_mosaic(layout, mosaic_result, tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY, layout)
    dehaze_file(tiles, tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.transform.almost_equals(MERCATOR["transform"])
        assert compute_abs_difference(dataset.read()[:3], mosaic_result).max() <= 1
    dehaze_batch(tiles, tmp_path / "out")
    assert read_files(tmp_path / "out").keys() == read_files(tiles).keys()
    assert compute_abs_difference(read_tiles(tmp_path / "out"), mosaic_result).max() <= 1


def test_writing_the_same_grid_resamples_nothing(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY)
    dehaze_file(tiles, tmp_path / "out", format="tms", tile_size=SIZE, strength=0)
    assert (read_tiles(tmp_path / "out") == HAZY).all()


@pytest.mark.parametrize("layout", ["xyz", "ortho4xp"])
def test_clear_jpeg_tiles_are_copied(layout, tmp_path):
    tiles = write_tiles(tmp_path / "Orthophotos", make_clear_image(4 * SIZE), layout, ".jpg")
    (result,) = dehaze_batch(tiles, tmp_path / "out", min_haze=0.2)
    assert result.details["copied_tiles"] == 16
    assert read_files(tmp_path / "out") == read_files(tiles)


def test_ortho4xp_textures_are_dehazed_in_every_copy(tmp_path):
    tiles = write_tiles(tmp_path / "Ortho4XP/Orthophotos", HAZY, "ortho4xp", ".jpg")
    shutil.copytree(tiles / "+40+010/+49+015", tiles / "+40+010/+49+014")
    dehaze_batch(tiles.parent, tmp_path / "out", quality=98)
    output = tmp_path / "out/Orthophotos"
    assert read_files(output / "+40+010/+49+014") == read_files(output / "+40+010/+49+015")
    assert open_imagery(output).profile.georeference.transform.almost_equals(MERCATOR["transform"])
    dehaze_file(write_raster(tmp_path / "in.tif", read_tiles(tiles), **MERCATOR), tmp_path / "mosaic.tif")
    assert compute_abs_difference(read_tiles(output), read_pixels(tmp_path / "mosaic.tif")).mean() < 2


def test_overviews_follow_the_finest_level(mosaic_result, tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY)
    write_tiles(tiles, halve_image(HAZY), zoom=ZOOM - 1)
    (tiles / "tiles.json").write_text('{"scheme": "xyz"}')
    dehaze_batch(tiles, tmp_path / "out")
    assert (
        compute_abs_difference(read_tiles(tmp_path / f"out/{ZOOM - 1}"), halve_image(mosaic_result)).max()
        <= 2
    )
    assert (tmp_path / "out/tiles.json").exists()


def test_coarser_level_fills_the_area_that_the_finest_lacks(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY[:, :128, :128])
    write_tiles(tiles, np.full((3, 128, 128), 77, np.uint8), zoom=ZOOM - 1)
    expected = np.full_like(HAZY, 77)
    expected[:, :128, :128] = HAZY[:, :128, :128]
    assert (read_tiles(tiles) == expected).all()


def test_rerun_skips_and_restores_a_missing_output(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY[:, :128, :128])
    statuses = [dehaze_batch(tiles, tmp_path / "out")[0].status for _ in range(2)]
    expected = read_files(tmp_path / "out")
    next((tmp_path / "out").rglob("*.png")).unlink()
    assert [*statuses, dehaze_batch(tiles, tmp_path / "out")[0].status] == ["done", "skipped", "done"]
    assert read_files(tmp_path / "out") == expected


def test_foreign_tiles_are_replaced_only_with_overwrite(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY[:, :128, :128])
    expected = read_files(write_tiles(tmp_path / "out", make_clear_image(SIZE)))
    assert "--overwrite" in dehaze_batch(tiles, tmp_path / "out")[0].error
    assert read_files(tmp_path / "out") == expected
    assert dehaze_batch(tiles, tmp_path / "out", overwrite=True)[0].status == "done"


def test_input_tiles_are_never_the_output(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY[:, :128, :128])
    with pytest.raises(OutputError, match="would replace the input"):
        dehaze_file(tiles, tiles, format="xyz", overwrite=True)
    with pytest.raises(OptionError, match="input tile directory"):
        dehaze_batch(tiles / str(ZOOM), tiles, format="xyz", merge=True)


def test_damaged_tile_is_named(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY[:, :128, :128], suffix=".jpg")
    (damaged := next(tiles.rglob("*.jpg"))).write_text("<html>Too many requests</html>")
    assert str(damaged) in dehaze_batch(tiles, tmp_path / "out")[0].error


def test_glob_must_select_a_whole_tile_directory(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY[:, :128, :128])
    (result,) = dehaze_batch(f"{tiles}/**/*.png", tmp_path / "out", dry_run=True)
    assert result.input == str(tiles)
    with pytest.raises(InputError, match="only some tiles"):
        dehaze_batch(f"{tiles}/*/*/{ROW}.png", tmp_path / "out")


def test_photographs_filed_by_date_are_not_tiles(tmp_path):
    for number in (1, 2):
        write_raster(
            tmp_path / f"in/12/24/{number}.png", HAZY[:, :48, :64], driver="PNG", crs=None, transform=None
        )
    assert len(dehaze_batch(tmp_path / "in", tmp_path / "out", dry_run=True)) == 2


@pytest.mark.parametrize("level", [-3, 0, 2])
@pytest.mark.parametrize("latitude", [-72, -1, 0, 49, 50, 85])
def test_cdb_tiles_are_placed_where_the_writer_puts_them(level, latitude):
    scheme, count = CdbScheme("cdb", "geocells", "jp2", 1024), 1 << max(level, 0)
    tile = Tile(level, (89 - latitude) * count + count // 2, 37 * count + count - 1)
    placed = match_tile_path(f"/cdb/{scheme.get_paths(tile)[0]}").tile
    tile_set = TileSet("/cdb", "cdb", 4326, 1, 1024, [placed])
    rect = tile_set.get_pixel_rect(placed, level, placed.span)
    transform = tile_set.get_transform(level, placed.span) @ Affine.translation(rect.left, rect.top)
    assert transform.almost_equals(scheme.tile_grid.get_transform(tile), 1e-9)


def test_cdb_is_mirrored_with_its_other_datasets(tmp_path):
    geocell = {"crs": "EPSG:4326", "transform": Affine(2 / 256, 0, 14, 0, -1 / 256, 51)}
    source, cdb = write_raster(tmp_path / "in.tif", HAZY, **geocell), tmp_path / "cdb"
    dehaze_file(source, tmp_path / "expected.tif")
    dehaze_file(source, cdb, format="cdb", zoom=-2, strength=0)
    elevation = write_raster(
        cdb / "Tiles/N50/E014/001_Elevation/LC/U0/elevation.tif", np.ones((1, 8, 8), np.float32)
    )
    (result,) = dehaze_batch(cdb, tmp_path / "out")
    assert result.status == "done"
    assert read_files(tmp_path / "out").keys() == read_files(cdb).keys()
    assert (tmp_path / "out" / elevation.relative_to(cdb)).read_bytes() == elevation.read_bytes()
    assert (
        compute_abs_difference(read_tiles(tmp_path / "out"), read_pixels(tmp_path / "expected.tif")).max()
        <= 1
    )
    assert validate(tmp_path / "out").ok


def test_deletion_marker_of_a_cdb_is_not_a_tile(tmp_path):
    names = [
        f"Tiles/N49/E015/004_Imagery/L01/U0/N49E015_D004_S001_T001_L01_U0_R{right}.jp2" for right in (0, 1)
    ]
    (tmp_path / names[0]).parent.mkdir(parents=True)
    (tmp_path / names[0]).write_bytes(b"not read")
    (tmp_path / names[1]).touch()
    assert open_imagery(tmp_path).files == (str(tmp_path / names[0]),)


def test_tile_directory_is_a_match_reference_like_its_mosaic(tmp_path):
    base = (make_clear_image(4 * SIZE) * 0.7).astype(np.uint8)
    source = write_raster(tmp_path / "in.tif", HAZY, **MERCATOR)
    dehaze_file(source, tmp_path / "a.tif", match=write_tiles(tmp_path / "base", base))
    dehaze_file(source, tmp_path / "b.tif", match=write_raster(tmp_path / "base.tif", base, **MERCATOR))
    assert compute_abs_difference(read_pixels(tmp_path / "a.tif"), read_pixels(tmp_path / "b.tif")).max() <= 1


def test_unchanged_jpeg_tiles_are_not_encoded_again_in_a_pyramid(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", HAZY, suffix=".jpg")
    dehaze_file(tiles, tmp_path / "out", format="xyz", tile_format="jpeg", tile_size=SIZE, strength=0)
    assert (read_tiles(tmp_path / "out") == read_tiles(tiles)).all()
    assert validate(tmp_path / "out").ok


def test_tile_directory_is_a_background(tmp_path):
    base = write_tiles(tmp_path / "base", clear := make_clear_image(SIZE))
    source = write_raster(tmp_path / "in.tif", HAZY[:, :32, :32], **MERCATOR)
    dehaze_file(
        source, tmp_path / "out", format="xyz", tile_size=SIZE, zoom=ZOOM, background=base, strength=0
    )
    clear[:, :32, :32] = HAZY[:, :32, :32]
    assert (read_tiles(tmp_path / "out") == clear).all()
