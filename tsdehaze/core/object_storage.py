"""Reading and writing objects by URL: `s3://`, `gs://` and `az://`, or the equivalent GDAL paths.

Each write is atomic. Transient failures are retried; the others raise ReadError or OutputError.
"""

import io
import mimetypes
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tsdehaze.core.content_digest import choose_part_size
from tsdehaze.core.errors import OutputError, ReadError, TsdehazeError
from tsdehaze.core.files import replace_atomically, translate_os_errors
from tsdehaze.core.object_clients import get_client

_URL_PATTERN = re.compile(r"(?:(s3|gs|az)://|/vsi(s3|gs|az)/)([^/]+)/?(.*)", re.DOTALL)
_MAX_CONCURRENT_REQUESTS = 16
_MAX_CONCURRENT_PARTS = 4


class ObjectInfo(NamedTuple):
    size: int
    etag: str


def is_object_url(name: object) -> bool:
    return isinstance(name, str) and _URL_PATTERN.match(name) is not None


def convert_to_gdal_path(url: str) -> str:
    return "/vsi{}/{}/{}".format(*_split_url(url))


def map_requests[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Call `function` concurrently, to hide the latency of its requests."""
    executor = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, "tsdehaze-request")
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(cancel_futures=True)


def list_objects(prefix: str) -> dict[str, ObjectInfo]:
    """Return the objects under `prefix`, at any depth, by their name relative to it."""
    with _open_request(prefix) as (client, key):
        objects = {
            item["path"][len(key) :].lstrip("/"): _create_info(item)
            for chunk in client.list(key or None, chunk_size=1000)
            for item in chunk
        }
    # Web consoles create an empty object for each directory.
    directories = {name[: match.start()] for name in objects for match in re.finditer("/", name)}
    return {name: info for name, info in objects.items() if name and (info.size or name not in directories)}


def list_object_names(prefix: str) -> list[str]:
    """Return the base names of the objects directly under `prefix`."""
    with _open_request(prefix) as (client, key):
        return [
            item["path"].rpartition("/")[2] for item in client.list_with_delimiter(key or None)["objects"]
        ]


def fetch_object_info(url: str) -> ObjectInfo | None:
    """Return None if there is no such object."""
    with _open_request(url) as (client, key), suppress(FileNotFoundError):
        return _create_info(client.head(key)) if key else None
    return None


def read_object(url: str) -> bytes | None:
    """Return None if there is no such object."""
    with _open_request(url) as (client, key), suppress(FileNotFoundError):
        return bytes(client.get(key).bytes())
    return None


def open_object(url: str, size: int) -> io.BufferedReader:
    """Return a seekable file that requests small byte ranges, as reading a header needs."""
    return io.BufferedReader(_RangeReader(url, size), 2**12)


def download_object(url: str, path: Path) -> None:
    with translate_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
        file.writelines(_iter_chunks(url))


def upload_object(url: str, content: Path | bytes) -> None:
    part_size = choose_part_size(content.stat().st_size if isinstance(content, Path) else len(content))
    content_type = mimetypes.guess_type(url)[0] or "application/octet-stream"
    with _open_request(url, is_write=True) as (client, key):
        client.put(
            key,
            content,
            attributes={"Content-Type": content_type},
            use_multipart=part_size is not None,
            chunk_size=part_size or 1,
            max_concurrency=_MAX_CONCURRENT_PARTS,
        )


def delete_object(url: str) -> None:
    with _open_request(url, is_write=True) as (client, key), suppress(FileNotFoundError):
        client.delete(key)


def delete_prefix(prefix: str) -> None:
    map_requests(delete_object, [f"{prefix}/{name}" for name in list_objects(prefix)])


def _iter_chunks(url: str) -> Iterator[Any]:
    with _open_request(url) as (client, key):
        yield from client.get(key).stream()


def _split_url(url: str) -> tuple[str, str, str]:
    match = _URL_PATTERN.match(url)
    assert match, "not an object URL"
    return match[1] or match[2], match[3], match[4].rstrip("/")


def _create_info(item: dict[str, Any]) -> ObjectInfo:
    return ObjectInfo(item["size"], (item["e_tag"] or str(item["last_modified"])).strip('"'))


@contextmanager
def _open_request(url: str, *, is_write: bool = False) -> Iterator[tuple[Any, str]]:
    """Yield the client and the key of `url`, and convert the client's errors."""
    scheme, bucket, key = _split_url(url)
    try:
        yield get_client(scheme, bucket), key
    except TsdehazeError:
        raise
    except Exception as error:
        # A response may repeat the access key and the session token, so it is neither quoted nor chained.
        raise (OutputError if is_write else ReadError)(
            f"{url} cannot be {'written' if is_write else 'read'} ({_describe_error(error)}); "
            "check the bucket, the credentials, the region and the endpoint, then rerun."
        ) from None


def _describe_error(error: Exception) -> str:
    text = str(error)
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return f"HTTP status {status[1]}" + (f", {code[1]}" if code else "")
    return re.split(r"[\n<{]", text)[0].strip() or type(error).__name__


class _RangeReader(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (length := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        with _open_request(self._url) as (client, key):
            data = client.get_range(key, start=self._position, length=length)
        buffer[: len(data)] = memoryview(data)
        self._position += len(data)
        return len(data)
