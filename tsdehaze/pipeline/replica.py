"""A local copy of objects, so that code for files can read and write a bucket."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tsdehaze.core.content_digest import compute_content_digest
from tsdehaze.core.errors import InputError, OutputError
from tsdehaze.core.files import translate_os_errors
from tsdehaze.core.object_storage import (
    ObjectInfo,
    delete_object,
    download_object,
    fetch_object_info,
    list_objects,
    map_requests,
    upload_object,
)
from tsdehaze.core.work_directory import WORK_DIRECTORY_SUFFIX
from tsdehaze.outputs.geotiff.cog import list_sidecars
from tsdehaze.outputs.image_file import PRJ_OWNER_SUFFIXES, list_world_files
from tsdehaze.outputs.storage.directory import CDB_STATE_DIRECTORY
from tsdehaze.outputs.storage.manifest import REPLACING, StoreManifest, is_inside_store

_MANIFEST_SUFFIXES = ("/.tsdehaze/store.json", f"/{CDB_STATE_DIRECTORY}/store.json")


def _is_shared_name(name: str) -> bool:
    """Whether `name` belongs in the bucket, as opposed to being a lock or unfinished work."""
    is_lock = "tsdehaze" in name and name.endswith(("/lock", ".lock"))
    return not (is_lock or f"{WORK_DIRECTORY_SUFFIX}/" in name or name.endswith(".partial"))


@dataclass
class Replica:
    """Mirrors `files` and `directories`, whose names are relative to both `prefix` and `root`.

    `objects` is the listing at the time of the last `pull_files` or `push_files`.
    """

    prefix: str
    root: Path
    files: Sequence[str] = ()  # the first is uploaded last
    directories: Sequence[str] = ()
    includes_name: Callable[[str], bool] = lambda name: True
    objects: dict[str, ObjectInfo] = field(default_factory=dict)
    _file_signatures: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def for_output(cls, url: str, root: Path, *, is_directory: bool) -> "Replica":
        prefix, _, name = url.rpartition("/")
        if is_directory:
            return cls(prefix, root, directories=[name])
        path, world_files = Path(name), list_world_files(Path(name))
        related_paths = [*list_sidecars(path), *world_files]
        if world_files:
            related_paths.append(prj_path := path.with_suffix(".prj"))
            if fetch_object_info(f"{prefix}/{prj_path}"):  # the writer keeps it if another file shares it
                suffixes = {case for suffix in PRJ_OWNER_SUFFIXES for case in (suffix, suffix.upper())}
                related_paths += map(path.with_suffix, sorted(suffixes - {path.suffix}))
        return cls(prefix, root, [name, *map(str, related_paths)])

    def list_remote(self) -> dict[str, ObjectInfo]:
        infos = map_requests(fetch_object_info, map(self._get_url, self.files))
        objects = {name: info for name, info in zip(self.files, infos, strict=True) if info}
        for directory in self.directories:
            listing = list_objects(self._get_url(directory))
            objects |= {f"{directory}/{name}": info for name, info in listing.items()}
        if name := next((name for name in objects if not is_inside_store(name)), None):
            raise InputError(f"{self._get_url(name)} has a key that is not a relative path; rename it.")
        return {name: info for name, info in objects.items() if self._is_mirrored(name)}

    def pull_files(self, *, downloads_files: bool = True) -> None:
        """Make the local files equal the objects.

        Without `downloads_files`, each of `files` that exists gets a placeholder, which is enough to replace it.
        """
        self.objects = self.list_remote()

        def pull_object(name: str) -> None:
            path = self.root / name
            if name in self.files and not downloads_files:
                path.write_bytes(b"placeholder")
            elif not self._has_same_content(name):
                download_object(self._get_url(name), path)

        with translate_os_errors(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            for name in self._scan_local().keys() - self.objects.keys():
                (self.root / name).unlink()
            for directory in self.directories:  # an empty directory would count as content
                for path, _, _ in (self.root / directory).walk(top_down=False):
                    if not any(path.iterdir()):
                        shutil.rmtree(path)
            map_requests(pull_object, self.objects)
            self._file_signatures = self._scan_local()

    def list_changed(self) -> list[str]:
        """Return the local files that differ from the objects."""
        written = [
            name for name, value in self._scan_local().items() if value != self._file_signatures.get(name)
        ]
        are_same = map_requests(self._has_same_content, written)
        return [name for name, is_same in zip(written, are_same, strict=True) if not is_same]

    def check_unchanged(self) -> None:
        objects = self.list_remote()
        if changes := sorted(objects.items() ^ self.objects.items()):
            raise OutputError(
                f"{self._get_url(changes[0][0])} was changed by another process during the run; "
                "rerun when it is no longer written to."
            )

    def push_files(self, pending_state: Mapping[str, bytes] | None = None) -> None:
        """Upload the changes in an order that lets a rerun complete an interrupted call.

        `pending_state` is uploaded first. Its names get their local content, or are deleted, only after all else.
        """
        pending_state, changed = pending_state or {}, self.list_changed()
        deleted = (self.objects.keys() | pending_state.keys()) - self._scan_local().keys()
        manifests = [name for name in changed if name.endswith(_MANIFEST_SUFFIXES)]
        last = [name for name in changed if name in self.files[:1]]
        self._upload_contents(pending_state)
        self._upload_contents(self._create_pending_manifests(manifests, before_deletion=True))
        self._delete_objects([name for name in deleted if name not in pending_state])
        self._upload_contents(self._create_pending_manifests(manifests, before_deletion=False))
        deferred = {*manifests, *last, *pending_state}
        final_state = [name for name in pending_state if name not in deleted]
        for names in ([name for name in changed if name not in deferred], last, manifests, final_state):
            self._upload_contents({name: self.root / name for name in names})
        self._delete_objects([name for name in pending_state if name in deleted])
        self._file_signatures = self._scan_local()

    @contextmanager
    def edit_output(self, *, downloads_files: bool) -> Iterator[None]:
        """Pull, and push on success unless another process has changed the objects."""
        self.pull_files(downloads_files=downloads_files)
        yield
        self.check_unchanged()
        self.push_files()

    def _create_pending_manifests(self, names: Sequence[str], *, before_deletion: bool) -> dict[str, bytes]:
        """Every uploaded file must be under a manifest that lists it. A replaced store is marked as `REPLACING`."""
        contents = {}
        for name in names:
            manifest = StoreManifest.from_json((self.root / name).read_bytes(), self.root / name)
            if before_deletion and name in self.objects and not manifest.identity:
                previous_path = self.root / ".previous.partial"
                download_object(self._get_url(name), previous_path)
                manifest = StoreManifest.from_json(previous_path.read_bytes(), self.root / name)
                contents[name] = replace(manifest, unfinished=(REPLACING,)).to_json().encode()
            elif not before_deletion:
                unfinished = manifest.unfinished if manifest.identity else (REPLACING,)  # only merges set it
                contents[name] = replace(manifest, unfinished=unfinished).to_json().encode()
        return contents

    def _upload_contents(self, contents: Mapping[str, Path | bytes]) -> None:
        map_requests(lambda name: upload_object(self._get_url(name), contents[name]), contents)

    def _delete_objects(self, names: Sequence[str]) -> None:
        map_requests(delete_object, map(self._get_url, names))

    def _get_url(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    def _is_mirrored(self, name: str) -> bool:
        return _is_shared_name(name) and self.includes_name(name)

    def _has_same_content(self, name: str) -> bool:
        path, info = self.root / name, self.objects.get(name)
        is_same_size = info and path.is_file() and path.stat().st_size == info.size
        return bool(info and is_same_size and compute_content_digest(path) == info.etag)

    def _scan_local(self) -> dict[str, tuple[int, ...]]:
        paths = [path for name in self.files if (path := self.root / name).is_file()]
        for directory in self.directories:
            paths += [parent / name for parent, _, names in (self.root / directory).walk() for name in names]
        statuses = {path.relative_to(self.root).as_posix(): os.stat(path) for path in paths}  # noqa: PTH116
        return {
            name: (status.st_ino, status.st_size, status.st_mtime_ns)
            for name, status in statuses.items()
            if self._is_mirrored(name)
        }
