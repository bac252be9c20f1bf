"""A pool of open GDAL datasets. A dataset is not thread-safe, so each is used by one thread at a time."""

import atexit
import logging
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from tsdehaze.core.errors import InputError, ReadError
from tsdehaze.core.object_clients import get_gdal_s3_options
from tsdehaze.core.object_storage import convert_to_gdal_path, is_object_url
from tsdehaze.core.redaction import get_redacting_logger, is_virtual_path

# Each tile is read once, so GDAL's default cache (5% of RAM) has no benefit.
_GDAL_CACHE_BYTES = 64 * 2**20
_MAX_IDLE_DATASETS = 64
_ENDPOINT_VARIABLES = {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}
# An environment variable of the same name overrides each of these.
HTTP_OPTIONS = {
    "GDAL_HTTP_CONNECTTIMEOUT": "10",
    "GDAL_HTTP_LOW_SPEED_TIME": "10",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_MAX_RETRY": "5",
    "GDAL_HTTP_RETRY_DELAY": "0.25",  # seconds; GDAL doubles it after each attempt
    # Otherwise a later job would see cached failures and stale data.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/:/vsigs/:/vsiaz/",
}

_idle_datasets: list[tuple[object, DatasetReader]] = []
_lock = threading.Lock()
_saved_cache_sizes: list[int] = []  # one entry for each open session

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module="rasterio")


def _record_http_status(record: logging.LogRecord) -> bool:
    """GDAL reports the status of a failed block read only in warnings."""
    if match := re.search(r"(?:HTTP error code: |response_code=)(\d{3})", record.getMessage()):
        _last_failure.http_status = match[1]
    return True


_last_failure = threading.local()
for _logger_name in ("rasterio._env", "rasterio._err"):
    get_redacting_logger(_logger_name).addFilter(_record_http_status)


@contextmanager
def open_gdal_session() -> Iterator[None]:
    """Bound GDAL's block cache while any session is open, and close the pooled datasets afterwards."""
    with _lock:
        _saved_cache_sizes.append(
            _saved_cache_sizes[0] if _saved_cache_sizes else get_gdal_config("GDAL_CACHEMAX")
        )
        limit_gdal_cache()
    try:
        with rasterio.Env():
            yield
    finally:
        close_idle_datasets()
        with _lock:
            cache_size = _saved_cache_sizes.pop()
            if not _saved_cache_sizes:
                set_gdal_config("GDAL_CACHEMAX", cache_size)


def _get_http_options() -> dict[str, str]:
    return {key: value for key, value in HTTP_OPTIONS.items() if key not in os.environ}


def limit_gdal_cache() -> None:
    """Limit GDAL's block cache without restoring it later, as a cluster worker requires."""
    set_gdal_config("GDAL_CACHEMAX", _GDAL_CACHE_BYTES)


@contextmanager
def translate_gdal_errors(name: str) -> Iterator[None]:
    """Convert a GDAL error to a `ReadError` that names the dataset `name`."""
    _last_failure.http_status = None
    try:
        yield
    except (RasterioError, CPLE_BaseError) as error:
        cause: BaseException = error
        messages = [name, str(cause)]
        while cause.__cause__:
            cause = cause.__cause__
            messages.append(str(cause))
        detail = " ".join(str(cause).split()).rstrip(".")
        if _last_failure.http_status:
            detail = f"HTTP status {_last_failure.http_status}"
        if re.search(r"://|HTTP|CURL|\?\S+=", " ".join([detail, *messages])):
            # The chained GDAL error would put the URL's secrets into tracebacks.
            raise ReadError(
                f"{name} cannot be read ({detail}); check the URL, its credentials and the server, then rerun."
            ) from None
        if not is_virtual_path(name) and not os.path.exists(name) and "No such file" in detail:  # noqa: PTH110
            raise ReadError(f"{name} does not exist; check the path.") from error
        remedy = (
            "check that the file exists and is readable"
            if re.search("No such file|Permission denied", detail)
            else "check that it is a complete raster in a format that GDAL reads"
        )
        raise ReadError(f"{name} cannot be read ({detail}); {remedy}.") from error
    except UnicodeError as error:
        raise InputError(
            f"{name} has text that is not UTF-8 in its name, its CRS or its band names; "
            "rename it, or reset them with gdal_edit."
        ) from error


@contextmanager
def acquire_dataset(name: str, token: object) -> Iterator[DatasetReader]:
    """Yield a dataset for exclusive use. It is reused only for the same `token`, so it is never stale."""
    with _lock:
        idle_entry = next((entry for entry in reversed(_idle_datasets) if entry[0] == token), None)
        if idle_entry:
            _idle_datasets.remove(idle_entry)
    # GDAL's whole-image PNG optimisation does not report a truncated file.
    # By default, GDAL writes a .properties file beside a .tar.gz file.
    options = {"GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO", "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO"}
    path = convert_to_gdal_path(name) if is_object_url(name) else name
    if path.startswith("/vsis3/") or (path.endswith(".vrt") and os.environ.keys() & _ENDPOINT_VARIABLES):
        # The options are thread-local, so GDAL's own threads would use the default endpoint.
        options |= get_gdal_s3_options() | {"VRT_NUM_THREADS": "1"}
    with translate_gdal_errors(name), rasterio.Env(**options, **_get_http_options()):
        dataset = idle_entry[1] if idle_entry else rasterio.open(path)
        try:
            yield dataset
        except BaseException:
            dataset.close()
            raise
    with _lock:
        _idle_datasets.append((token, dataset))
        if len(_idle_datasets) > _MAX_IDLE_DATASETS:
            _idle_datasets.pop(0)[1].close()


@atexit.register  # for a cluster's worker: datasets that outlive the interpreter fill its log with errors
def close_idle_datasets() -> None:
    with _lock:
        while _idle_datasets:
            _idle_datasets.pop()[1].close()
