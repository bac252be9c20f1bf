"""Jobs that read and write an S3 server. Objects are checked with botocore, which tsdehaze does not use for data."""

import json
import os
import secrets
import zipfile

import numpy as np
import pytest

from tests.processes import PROGRAM, start_process, wait_until
from tests.rasters import make_hazy_image, make_offset_profile, write_raster, write_vrt
from tests.s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, start_s3_server
from tsdehaze import InputError, OptionError, OutputError, dehaze_batch, dehaze_file
from tsdehaze.core import object_clients
from tsdehaze.core.content_digest import compute_content_digest
from tsdehaze.core.object_storage import fetch_object_info, upload_object

FAST = {"seamlines": "none"}
XYZ = {"format": "xyz", "zoom": "16-17", **FAST}


class Prefix:
    """A new prefix in the bucket."""

    def __init__(self, client):
        self.client, self.key = client, secrets.token_hex(4)
        self.url = f"s3://{BUCKET}/{self.key}"

    def put_object(self, name, content):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.key}/{name}", Body=content)

    def upload_tree(self, directory, name):
        for relative_path, content in read_tree(directory).items():
            self.put_object(f"{name}/{relative_path}", content)
        return f"{self.url}/{name}"

    def read_tree(self, name):
        prefix = f"{self.key}/{name}".rstrip("/") + "/"
        listing = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
        return {
            item["Key"][len(prefix) :]: self.client.get_object(Bucket=BUCKET, Key=item["Key"])["Body"].read()
            for item in listing
        }


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def select_outputs(files):
    return {
        name: data for name, data in files.items() if "tsdehaze-batch/" not in name and name[-4:] != "lock"
    }


def list_statuses(results):
    return [result.error or result.status for result in results]


def write_sheet(directory, index, seed=None, **profile):
    pixels = make_hazy_image(200, seed=index if seed is None else seed)
    return write_raster(
        directory / f"north/{index}.tif", pixels, **make_offset_profile(0, 200 * index), **profile
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as proxy_and_client:
        yield proxy_and_client


@pytest.fixture
def proxy(server):
    server[0].reset_faults()
    return server[0]


@pytest.fixture
def prefix(server, proxy):
    return Prefix(server[1])


@pytest.fixture
def archive(tmp_path):
    for index in range(3):
        write_sheet(tmp_path / "archive", index)
    return tmp_path / "archive"


@pytest.fixture
def source(archive, prefix):
    return prefix.upload_tree(archive, "archive")


@pytest.mark.parametrize(
    "options", [FAST, {"format": "jpeg", **FAST}, {"format": "tiles", **FAST}, XYZ], ids=str
)
def test_bucket_equals_local_and_rerun_reads_no_pixels(options, archive, source, prefix, proxy, tmp_path):
    dehaze_batch(archive, tmp_path / "clean", **options)
    results = dehaze_batch(source, f"{prefix.url}/clean/", **options)
    assert list_statuses(results) == ["done"] * 3
    assert results[0].input == f"{source}/north/0.tif"
    assert results[0].output.startswith(f"{prefix.url}/clean")
    assert select_outputs(prefix.read_tree("clean")) == select_outputs(read_tree(tmp_path / "clean"))
    proxy.reset_faults()
    rerun = dehaze_batch(source, f"{prefix.url}/clean", **options)
    assert [(item.input, item.output, item.haze, "skipped") for item in results] == [
        (item.input, item.output, item.haze, item.status) for item in rerun
    ]
    assert {request.method for request in proxy.list_requests()} == {"GET", "HEAD"}
    # GDAL requests headers in blocks of 16 KiB. A sheet has 117 KiB.
    assert max(request.response_size for request in proxy.list_requests()) <= 2**14
    assert not list(os.scandir(os.environ["XDG_CACHE_HOME"] + "/tsdehaze"))


def test_bucket_and_disk_share_state(archive, source, prefix, tmp_path):
    dehaze_batch(source, tmp_path / "clean", **FAST)
    assert list_statuses(dehaze_batch(archive, tmp_path / "clean", **FAST)) == ["skipped"] * 3
    out = prefix.upload_tree(tmp_path / "clean", "clean")
    assert list_statuses(dehaze_batch(archive, out, **FAST)) == ["skipped"] * 3


@pytest.mark.parametrize("options", [FAST, XYZ], ids=str)
def test_changed_and_deleted_objects_update_the_output(options, archive, source, prefix, tmp_path):
    dehaze_batch(source, f"{prefix.url}/clean", **options)
    dehaze_batch(archive, tmp_path / "clean", **options)
    prefix.put_object("archive/north/0.tif", write_sheet(archive, 0, seed=9).read_bytes())
    prefix.client.delete_object(Bucket=BUCKET, Key=f"{prefix.key}/archive/north/2.tif")
    (archive / "north/2.tif").unlink()
    assert list_statuses(dehaze_batch(source, f"{prefix.url}/clean", **options)) == ["done"] * 2
    dehaze_batch(archive, tmp_path / "clean", **options)
    actual, expected = (
        select_outputs(prefix.read_tree("clean")),
        select_outputs(read_tree(tmp_path / "clean")),
    )
    for files in (actual, expected):  # a rebuilt store has a random identity
        files.pop(".tsdehaze/store.json", None)
    assert actual == expected


def test_sidecars_vrts_archives_and_odd_names_equal_local(archive, prefix, tmp_path):
    with (archive / "north/0.tif.aux.xml").open("w") as file:
        bands = "".join(
            f'<PAMRasterBand band="{band}"><NoDataValue>7</NoDataValue></PAMRasterBand>' for band in "123"
        )
        file.write(f"<PAMDataset>{bands}</PAMDataset>")
    write_raster(archive / "Zürich #1+2%20.tif", make_hazy_image(64), **make_offset_profile(10**5, 0))
    hidden = write_raster(archive / ".parts/a.tif", make_hazy_image(64))
    vrt = write_vrt(archive / "joined.vrt", 64, 64, [(hidden, 0, 0)])
    vrt.write_text(
        vrt.read_text().replace(f"<SourceFilename>{archive}/", '<SourceFilename relativeToVRT="1">')
    )
    far = write_raster(tmp_path / "far.tif", make_hazy_image(64), **make_offset_profile(0, 10**5))
    with zipfile.ZipFile(archive / "far.zip", "w") as file:
        file.write(far, "far.tif")
    dehaze_batch(archive, tmp_path / "clean", **FAST)
    results = dehaze_batch(prefix.upload_tree(archive, "archive"), f"{prefix.url}/archive/clean", **FAST)
    assert list_statuses(results) == ["done"] * 6
    assert all(result.input.startswith(prefix.url) for result in results)
    assert select_outputs(prefix.read_tree("archive/clean")) == select_outputs(read_tree(tmp_path / "clean"))
    results = dehaze_batch(f"{prefix.url}/archive/n*/[01].tif", tmp_path / "subset", dry_run=True)
    assert [result.output for result in results] == [str(tmp_path / f"subset/north/{i}.tif") for i in "01"]


def test_tile_directory_is_mirrored_between_prefixes(archive, prefix, tmp_path):
    dehaze_file(archive / "north/0.tif", tmp_path / "tiles", strength=0, **XYZ)
    dehaze_batch(tmp_path / "tiles", tmp_path / "clean", **FAST)
    source = prefix.upload_tree(tmp_path / "tiles", "tiles")
    for expected in ("done", "skipped"):
        assert list_statuses(dehaze_batch(source, f"{prefix.url}/clean", **FAST)) == [expected]
    assert select_outputs(prefix.read_tree("clean")) == select_outputs(read_tree(tmp_path / "clean"))


@pytest.mark.parametrize(("name", "options"), [("a.jpg", FAST), ("a.mbtiles", FAST), ("tiles", XYZ)])
def test_run_writes_a_bucket_and_needs_overwrite(name, options, archive, prefix, tmp_path):
    (tmp_path / "out").mkdir()
    url = f"{prefix.url}/{name}"
    assert dehaze_file(archive / "north/2.tif", url, **options).output == url
    with pytest.raises(OutputError, match=f"{url}.*--overwrite"):
        dehaze_file(archive / "north/0.tif", url, **options)
    dehaze_file(archive / "north/0.tif", url, overwrite=True, **options)
    dehaze_file(archive / "north/0.tif", tmp_path / "out" / name, **options)
    assert prefix.read_tree("") == select_outputs(read_tree(tmp_path / "out"))


def test_projection_file_of_a_shapefile_is_kept(archive, prefix):
    for name in ("a.shp", "a.prj"):
        prefix.put_object(name, b"someone's file")
    dehaze_file(archive / "north/0.tif", f"{prefix.url}/a.jpg", overwrite=True, **FAST)
    assert {prefix.read_tree("")[name] for name in ("a.shp", "a.prj")} == {b"someone's file"}


def test_foreign_object_is_not_replaced(source, prefix):
    prefix.put_object("clean/north/1.tif", b"someone's file")
    statuses = list_statuses(dehaze_batch(source, f"{prefix.url}/clean", **FAST))
    assert (statuses[0], "--overwrite" in statuses[1]) == ("done", True)
    assert prefix.read_tree("clean")["north/1.tif"] == b"someone's file"
    with pytest.raises(OptionError, match="input directory"):
        dehaze_batch(source, source, overwrite=True)
    with pytest.raises(OptionError, match="--shard"):
        dehaze_batch(source, f"{prefix.url}/tiles", shard=(1, 2), **XYZ)


@pytest.mark.parametrize("options", [FAST, XYZ], ids=str)
def test_server_that_fails_a_tenth_of_requests(options, archive, source, prefix, proxy, tmp_path):
    dehaze_batch(archive, tmp_path / "clean", **options)
    proxy.reset_faults(failure_rate=0.1)
    assert list_statuses(dehaze_batch(source, f"{prefix.url}/clean", **options)) == ["done"] * 3
    assert sum(request.status >= 500 for request in proxy.list_requests()) > 5
    assert select_outputs(prefix.read_tree("clean")) == select_outputs(read_tree(tmp_path / "clean"))


@pytest.mark.parametrize(("options", "suffix"), [(FAST, ".tif"), (XYZ, ".png")], ids=str)
def test_rerun_on_another_machine_completes_a_killed_batch(
    options, suffix, archive, source, prefix, proxy, tmp_path
):
    dehaze_batch(archive, tmp_path / "clean", **options)
    expected = select_outputs(read_tree(tmp_path / "clean"))
    proxy.reset_faults(refused_suffix=max(name for name in expected if name.endswith(suffix)))
    flags = [f"--{key}={value}" for key, value in options.items()]
    arguments = "batch", source, "--out", f"{prefix.url}/clean", "--work-dir", tmp_path / "lost", *flags
    with start_process(*PROGRAM, *arguments):
        wait_until(lambda: sum(request.status >= 500 for request in proxy.list_requests()) > 1)
    proxy.reset_faults()
    assert set() < select_outputs(prefix.read_tree("clean")).keys() < expected.keys()
    assert "done" in list_statuses(dehaze_batch(source, f"{prefix.url}/clean", **options))
    actual = select_outputs(prefix.read_tree("clean"))
    assert actual.keys() == expected.keys()
    assert all(actual[name] == expected[name] for name in expected if name != ".tsdehaze/store.json")


def test_shards_share_only_the_bucket(archive, source, prefix, tmp_path):
    for index in (1, 2):
        dehaze_batch(source, f"{prefix.url}/clean", shard=(index, 2), work_dir=tmp_path / str(index), **FAST)
    dehaze_batch(archive, tmp_path / "clean", **FAST)
    assert select_outputs(prefix.read_tree("clean")) == select_outputs(read_tree(tmp_path / "clean"))
    assert list_statuses(dehaze_batch(source, f"{prefix.url}/clean", **FAST)) == ["skipped"] * 3


def test_cluster_workers_do_not_use_the_clients_disk(archive, source, prefix, tmp_path):
    from distributed import LocalCluster

    def replace_work_directory(progress):
        """A file in its place fails any access to the directory."""
        for path in (tmp_path / "work").glob("*/tsdehaze-job-*") if progress.stage == "survey" else ():
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
                path.touch()
                replaced_paths.append(path)
        if progress.stage == "write" and progress.done == progress.total:
            for path in replaced_paths:
                path.unlink(missing_ok=True)

    replaced_paths = []
    cluster_options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, scheduler_port=0, **cluster_options) as cluster:
        options = {"scheduler": cluster.scheduler_address, "work_dir": tmp_path / "work"}
        results = dehaze_batch(source, f"{prefix.url}/clean", progress=replace_work_directory, **options)
    assert (list_statuses(results), len(replaced_paths)) == (["done"] * 3, 1)
    dehaze_batch(archive, tmp_path / "clean")
    assert select_outputs(prefix.read_tree("clean")) == select_outputs(read_tree(tmp_path / "clean"))


@pytest.mark.parametrize("size", [0, 1000, 2**23 + 1])
def test_content_digest_equals_etag(size, prefix, tmp_path):
    (path := tmp_path / "data").write_bytes(np.random.default_rng(0).bytes(size))
    upload_object(f"{prefix.url}/data", path)
    assert fetch_object_info(f"{prefix.url}/data") == (size, compute_content_digest(path))


def test_profile_is_used_and_credentials_are_not_logged(source, prefix, tmp_path, monkeypatch, cli):
    profile = f"[imagery]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    (tmp_path / "credentials").write_text(profile)
    arguments = "batch", source, "--out", f"{prefix.url}/clean", "-v", "--report", tmp_path / "report.json"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY + "-wrong")
    text = cli(*arguments, status=1).output + (tmp_path / "report.json").read_text()
    assert "HTTP status 403" in text or "privileges" in text
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert "No AWS credentials" in cli(*arguments, status=2).output
    monkeypatch.setenv("AWS_PROFILE", "imagery")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "CPL_AWS_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "credentials"))
    text += cli(*arguments, "--seamlines=none").output + (tmp_path / "report.json").read_text()
    assert json.loads((tmp_path / "report.json").read_text())["counts"] == {"done": 3}
    assert ACCESS_KEY not in text
    assert SECRET_KEY not in text


def test_errors_name_the_cause(prefix, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="has no raster"):
        dehaze_batch(f"{prefix.url}/empty", tmp_path / "clean")
    with pytest.raises(InputError, match="s3://no-such-bucket/archive"):
        dehaze_batch("s3://no-such-bucket/archive", tmp_path / "clean")
    monkeypatch.setattr(object_clients, "find_spec", lambda name: None)
    with pytest.raises(OptionError, match=r"\[cloud\]"):
        dehaze_batch("s3://another-bucket/archive", tmp_path / "clean")
