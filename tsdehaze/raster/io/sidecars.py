"""Finding the sidecar files of rasters without opening them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from tsdehaze.core.errors import ReadError
from tsdehaze.core.object_clients import has_object_client
from tsdehaze.core.object_storage import is_object_url, list_object_names

# Appended to a raster's name or to its stem. World files are matched by pattern.
_SIDECAR_SUFFIXES = frozenset(
    (".msk", ".ovr", ".aux.xml", ".aux", ".rrd", ".xml", ".prj", ".wld", ".tab", ".hdr", ".rpb", ".imd")
)


class SidecarIndex:
    """Finds sidecars with one listing per directory. GDAL does not list those of a VRT's sources."""

    def __init__(self) -> None:
        self._names_by_directory: dict[str, dict[str, list[str]]] = {}

    def find_sidecars(self, path: str) -> list[str]:
        directory, name = os.path.split(path)
        if directory not in self._names_by_directory:
            self._names_by_directory[directory] = _index_sidecars(directory)
        names = self._names_by_directory[directory]
        stem, extension = os.path.splitext(name.lower())
        world_files = {f"{stem}{extension}w", f"{stem}{extension[:2]}{extension[-1:]}w"}
        matches = [
            match
            for match in (*names.get(name.lower(), ()), *names.get(stem, ()))
            if match != name and (not match.lower().endswith("w") or match.lower() in world_files)
        ]
        return [path.removesuffix(name) + match for match in sorted(set(matches))]

    def add_sidecars(self, paths: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(file for path in paths for file in (path, *self.find_sidecars(path))))


def _index_sidecars(directory: str) -> dict[str, list[str]]:
    """Map each lowercase name or stem to the files in `directory` that may be its sidecars."""
    index = defaultdict(list)
    is_prefix = is_object_url(directory) and has_object_client()
    # An HTTP URL or an archive member has no directory, and a bucket's policy may forbid listing.
    with suppress(OSError, ReadError):
        for name in list_object_names(directory) if is_prefix else os.listdir(directory or "."):
            lowercase = name.lower()
            suffix = ".aux.xml" if lowercase.endswith(".aux.xml") else os.path.splitext(lowercase)[1]
            if suffix in _SIDECAR_SUFFIXES or suffix.endswith("w"):
                index[lowercase.removesuffix(suffix)].append(name)
    return index
