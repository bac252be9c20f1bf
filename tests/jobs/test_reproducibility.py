"""The same input, settings and version give the same bytes, whatever the path, time and thread count."""

import shutil

import numpy as np
import pytest

from tests.rasters import add_haze, make_clear_image, make_offset_profile, write_raster
from tsdehaze import dehaze_batch, dehaze_file
from tsdehaze.settings.formats import FORMATS

OPTIONS = {
    **{name: {"zoom": "16-17"} for name in ("xyz", "tms", "mbtiles", "gpkg")},
    **{name: {"background": "grey"} for name in ("cdb", "ortho4xp")},
    "tiles": {"sheet_size": 256},
}
PIXEL_SCALES = {"cdb": 64, "flightgear": 64}  # finer imagery has larger or more tiles


def read_outputs(directory):
    """The digest cache and the archive's record hold locations, and are not outputs."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.startswith(("digests-", "archive-"))
    }


def list_differences(tmp_path, write_output, pixel_scale=1):
    clear, outputs = make_clear_image(128, 256), []
    for index, transmission in enumerate((0.55, 0.8)):
        pixels = add_haze(np.split(clear, 2, axis=2)[index], transmission)
        transform = make_offset_profile(0, 0)["transform"]
        profile = make_offset_profile(0, 128 * index, transform @ transform.scale(pixel_scale))
        write_raster(tmp_path / f"first/in/{index}.tif", pixels, **profile)
    shutil.copytree(tmp_path / "first", tmp_path / "second/copy", copy_function=shutil.copyfile)
    for directory, thread_count in ((tmp_path / "first", 1), (tmp_path / "second/copy", 3)):
        (directory / "out").mkdir()
        write_output(directory / "in", directory / "out", thread_count)
        outputs.append(read_outputs(directory / "out"))
    assert outputs[0]
    return sorted({name for name, _ in outputs[0].items() ^ outputs[1].items()})


@pytest.mark.parametrize("name", FORMATS)
def test_run_is_reproducible(name, tmp_path):
    def write_output(source, out, threads):
        path = out / f"clean{next(iter(FORMATS[name].suffixes), '')}"
        dehaze_file(sorted(source.iterdir()), path, format=name, threads=threads, **OPTIONS.get(name, {}))

    assert list_differences(tmp_path, write_output, PIXEL_SCALES.get(name, 1)) == []


@pytest.mark.parametrize(("name", "options"), [("clean", {}), ("clean.gpkg", OPTIONS["gpkg"])])
def test_batch_is_reproducible(name, options, tmp_path):
    def write_output(source, out, threads):
        assert {item.status for item in dehaze_batch(source, out / name, threads=threads, **options)} == {
            "done"
        }

    assert list_differences(tmp_path, write_output) == []
