"""Previews, in headless Chromium, and inspection."""

import json
import re
import shutil
import sys

import cv2
import numpy as np
import pytest
from affine import Affine
from playwright.sync_api import expect, sync_playwright
from pyproj import Transformer

from tests.rasters import (
    UTM,
    add_haze,
    compute_abs_difference,
    make_clear_image,
    make_hazy_image,
    make_offset_profile,
    read_pixels,
    write_raster,
    write_vrt,
)
from tsdehaze import Result, Settings, dehaze_batch, dehaze_file, inspect_file
from tsdehaze.core.runner import Runner
from tsdehaze.jobs import inspection
from tsdehaze.preview.gallery import write_gallery

HOSTILE = '"></script><img src=x onerror="document.title=1">&amp;'
HOSTILE_NAME = "a&amp;b" if sys.platform == "win32" else HOSTILE.replace("/", "")
# No name resolves, so the browser makes no background requests.
BROWSER_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page, which must log no error and request no other resource."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 1000}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on(
        "request",
        lambda request: (
            request.url.startswith("data:") or request.is_navigation_request() or errors.append(request)
        ),
    )
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert not errors


def take_screenshot(locator):
    return cv2.imdecode(np.frombuffer(locator.screenshot(), np.uint8), cv2.IMREAD_COLOR)[..., ::-1].transpose(
        2, 0, 1
    )


def test_run_preview_shows_before_and_after_and_escapes_text(dehaze, tmp_path, open_page):
    hazy = add_haze(make_clear_image(900, 1300), np.linspace(0.9, 0.45, 1300))
    source = write_raster(tmp_path / f"{HOSTILE_NAME}.tif", hazy, tags={"NOTE": HOSTILE})
    result = read_pixels(dehaze(source, preview=tmp_path / "page.html"))
    page = open_page(tmp_path / "page.html")
    assert page.title() == page.inner_text("h1") == source.name
    assert HOSTILE in page.inner_text("body")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    crop = page.locator("section", has_text="haziest area")
    top, left = (
        int(word.strip(",.").replace(",", "")) for word in crop.locator("p").inner_text().split()[2::2]
    )
    assert left > 600
    for position, pixels in (("100", hazy), ("0", result)):
        crop.locator("input").fill(position)
        actual, expected = (
            take_screenshot(crop.locator(".slider")),
            pixels[:, top : top + 512, left : left + 512],
        )
        assert (
            min(
                compute_abs_difference(actual[:, row : row + 400, 9:500], expected[:, 60:460, 9:500]).max()
                for row in (60, 61)
            )
            == 0
        )


def read_status(page, x, y):
    """Move the pointer to fractions `x` and `y` of the viewport, and return the status text."""
    box = page.locator(".viewport").bounding_box()
    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
    return page.inner_text("output")


def parse_numbers(text):
    return [float(number) for number in re.findall(r"[\d.]*\d", text)]


def test_run_preview_shows_seamlines_and_acquisitions(tmp_path, open_page):
    clear, names = make_clear_image(600, 1400), ["west.tif", f"{HOSTILE_NAME}.tif"]
    inputs = [
        write_raster(
            tmp_path / name, add_haze(clear[:, :, left:right], transmission), **make_offset_profile(0, left)
        )
        for name, left, right, transmission in zip(names, (0, 900), (900, 1400), (0.9, 0.5), strict=True)
    ]
    dehaze_file(inputs, tmp_path / "out.tif", preview=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    box = page.locator(".seamlines").evaluate(
        "path => ['x', 'y', 'width', 'height'].map(key => path.getBBox()[key])"
    )
    assert box == pytest.approx([900, 0, 0, 600], abs=8)
    assert page.locator("#overlay text").all_text_contents() == ["1", "2"]
    assert page.locator("#acquisitions td:nth-child(2)").all_inner_texts() == names
    crop = page.locator("section", has_text="between acquisitions 1 and 2")
    assert parse_numbers(crop.locator("p").inner_text())[1] + 256 == pytest.approx(900, abs=32)
    page.uncheck("#show-overlay")
    expect(page.locator("#overlay")).to_be_hidden()


def test_overview_pans_zooms_and_gives_coordinates(dehaze, tmp_path, open_page):
    dehaze(make_hazy_image(400, 800), preview=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    row, column, x, y, _, latitude, longitude = parse_numbers(read_status(page, 0.25, 0.75))
    assert (row, column) == pytest.approx((300, 200), abs=1)
    assert (x, y) == pytest.approx(UTM["transform"] @ (200, 300), abs=0.5)
    assert (latitude, longitude) == pytest.approx(
        Transformer.from_crs(UTM["crs"], 4326).transform(x, y), abs=2e-6
    )
    page.mouse.wheel(0, -600)  # 4x about the pointer
    expect(page.locator("#overlay")).to_have_attribute("viewBox", re.compile(" 200 100$"))
    assert parse_numbers(read_status(page, 0.75, 0.25))[:2] == pytest.approx((250, 300), abs=1)
    page.mouse.down()
    read_status(page, 0.25, 0.75)
    page.mouse.up()
    assert parse_numbers(read_status(page, 0.5, 0.75))[:2] == pytest.approx((250, 350), abs=1)
    page.click("text=Fit")
    assert parse_numbers(read_status(page, 0.5, 0.5))[:2] == pytest.approx((200, 400), abs=1)


@pytest.mark.parametrize(("crs", "longitude"), [("EPSG:32633", 15), ("EPSG:32660", 180)])
def test_batch_map_shows_footprints(tmp_path, open_page, crs, longitude):
    x, y = Transformer.from_crs(4326, crs).transform(50, longitude)
    for name, offset, transmission in (("west", -210, 0.9), (HOSTILE_NAME, 10, 0.5)):
        pixels, transform = (
            add_haze(make_clear_image(200), transmission),
            Affine(1, 0, x + offset, 0, -1, y + 100),
        )
        write_raster(tmp_path / f"in/{name}.tif", pixels, crs=crs, transform=transform)
    write_raster(tmp_path / "in/photo.tif", make_hazy_image(64), crs=None, transform=None)
    dehaze_batch(tmp_path / "in", tmp_path / "out", preview=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")

    def count_colours():
        return len({polygon.get_attribute("fill") for polygon in page.locator("#footprints polygon").all()})

    assert count_colours() == 2
    page.select_option("#colouring", "status")
    assert count_colours() == 1
    assert "west.tif: done" in read_status(page, 0.3, 0.5)
    assert parse_numbers(read_status(page, 0.5, 0.5))[:2] == pytest.approx((50, longitude), abs=1e-4)
    assert f"{HOSTILE_NAME}.tif: done" in read_status(page, 0.7, 0.5)
    page.mouse.down()
    page.mouse.up()
    assert page.locator("figure b").all_inner_texts() == [f"{HOSTILE_NAME}.tif"]


def test_batch_preview_sorts_worst_first(tmp_path, open_page):
    for index, (name, transmission) in enumerate({"thin": 0.85, HOSTILE_NAME: 0.45, "middle": 0.65}.items()):
        write_raster(
            tmp_path / f"in/{name}.tif",
            add_haze(make_clear_image(300), transmission),
            **make_offset_profile(0, 90_000 * index),
        )
    (tmp_path / "in/broken.tif").write_text(HOSTILE)
    for _ in range(2):  # the second time, every file is skipped
        dehaze_batch(tmp_path / "in", tmp_path / "out", preview=tmp_path / "page.html")
        page = open_page(tmp_path / "page.html")
        assert page.locator("figure b").all_inner_texts() == [
            "broken.tif",
            f"{HOSTILE_NAME}.tif",
            "middle.tif",
            "thin.tif",
        ]
        assert page.locator("figure img").count() == 6
    page.select_option("#order", "clearest")
    assert page.locator("figure b").first.inner_text() == "thin.tif"


def test_ten_thousand_files_are_paged_and_searchable(tmp_path, open_page, monkeypatch):
    monkeypatch.setattr("tsdehaze.preview.gallery._preview_file", lambda *arguments: ([], None))
    results = [Result(f"/in/sheet{index}.tif", "", "done", 1, index / 10_000) for index in range(10_000)]
    write_gallery(tmp_path / "page.html", HOSTILE, results, Settings(), Runner())
    page = open_page(tmp_path / "page.html")
    page.click("#next")
    assert page.locator("figure").count() == 120
    assert page.locator("figure b").first.inner_text() == "sheet9879.tif"
    page.fill("#filter", "sheet4321")
    assert page.locator("figure b").all_inner_texts() == ["sheet4321.tif"]


def test_inspect_reports_how_a_file_is_read(tmp_path, cli):
    pixels = make_hazy_image(400)[::-1].astype(np.uint16) * 16
    pixels[:, :100] = 0
    source = write_raster(tmp_path / "in.tif", pixels, nodata=0, roles=("blue", "green", "red"))
    (report,) = json.loads(cli("inspect", source, "--json").stdout)["files"]
    assert (report["colour_bands"], report["range"], report["resolution_m"]) == ([3, 2, 1], [0, 4080], 0.5)
    assert (report["valid_share"], set(report["metrics"])) == (
        0.75,
        {"mean_gradient", "edge_strength", "entropy", "variance"},
    )
    assert 0.25 < report["haze"] < 0.55
    assert "3, 2, 1" in cli("inspect", source).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["in.tif"]


@pytest.mark.parametrize(
    ("crs", "origin", "size", "metres"),
    [
        ("EPSG:4326", 60, 1e-5, 0.787),
        ("EPSG:3857", 8_399_738, 2, 1),
        ("EPSG:2263", 200_000, 1, 0.305),
        (None, 9, 2, None),
    ],
)
def test_ground_resolution_is_in_metres(tmp_path, crs, origin, size, metres):
    source = write_raster(
        tmp_path / "in.tif", make_hazy_image(20), crs=crs, transform=Affine(size, 0, 5, 0, -size, origin)
    )
    assert inspect_file(source).resolution_m == (metres and pytest.approx(metres, rel=0.01))


def test_max_haze_sets_exit_status_and_invalid_input_does_not_stop_inspect(hazy_file, tmp_path, cli):
    clear = write_raster(tmp_path / "clear.tif", make_clear_image(400))
    cli("inspect", clear, "--max-haze", 0.15)
    process = cli("inspect", tmp_path / "none.tif", clear, hazy_file, "--max-haze", 0.15, "--json", status=1)
    assert ["error" in entry for entry in json.loads(process.stdout)["files"]] == [True, False, False]
    assert "hazy.tif has a haze level" in process.stderr


def test_large_raster_is_inspected_from_a_sample(tmp_path, monkeypatch, open_page):
    monkeypatch.setattr(inspection, "_MAX_SAMPLE_REGIONS", 2)
    sheet = write_raster(tmp_path / "sheet.tif", make_hazy_image(1024, 2048), tiled=True)
    large = write_vrt(
        tmp_path / "large.vrt", 1024, 20480, [(sheet, 0, left) for left in range(0, 20480, 2048)]
    )
    report = inspect_file(large, preview=tmp_path / "page.html")
    assert report.read_share == 0.2
    assert report.haze == pytest.approx(inspect_file(sheet).haze, abs=0.05)
    assert "reduced size" in open_page(tmp_path / "page.html").inner_text(".note")


def test_inspect_finds_valid_pixels_in_sparse_raster(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "_MAX_SAMPLE_REGIONS", 2)
    sheet = write_raster(tmp_path / "sheet.tif", make_hazy_image(400))
    assert (
        inspect_file(write_vrt(tmp_path / "sparse.vrt", 1024, 20480, [(sheet, 0, 0)], nodata=0)).haze > 0.25
    )
