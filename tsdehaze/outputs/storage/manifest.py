"""The manifest of a store, which later runs and `validate` read. The field names are stored keys."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from tsdehaze.core.errors import OutputError
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.outputs.formats import import_format
from tsdehaze.outputs.tiling.scheme import TilingScheme
from tsdehaze.raster.geo.footprint import Bounds

FORMAT_VERSION = 2
REPLACING = "replacing"
BATCH_STATE_SUFFIX = ".tsdehaze-batch"
OWNER_TAG = "TSDEHAZE_OWNER"  # identifies a batch; kept only while no other job has written to the store


@dataclass(frozen=True)
class StoreManifest:
    format: str
    bounds: Bounds  # in degrees
    scheme: TilingScheme | None = None  # None for sheets
    levels: tuple[int, int] = (0, 0)
    tiles: int | None = None  # count of files or rows; unknown after a merge
    files: tuple[str, ...] = ()  # generated files other than tiles
    unfinished: tuple[str, ...] = ()  # bounds keys of incomplete merges, or REPLACING
    enlarged: Mapping[str, int] = field(
        default_factory=dict
    )  # finest level of upsampled inputs, by bounds key
    tags: Mapping[str, str] = field(default_factory=dict)  # version, weights and settings of the last job

    identity: str = ""  # set by the first merge; a batch's state is valid only for this ID
    options: Mapping[str, str] = field(default_factory=dict)  # those that later merges inherit, by field name
    version: int = (
        FORMAT_VERSION  # of the stored manifest; a store of version 1 is upgraded by its next merge
    )

    @property
    def is_outdated(self) -> bool:
        return self.version < FORMAT_VERSION

    def to_json(self) -> str:
        """An outdated manifest keeps its version, which must not change before its store is upgraded."""
        fields = asdict(self)
        return dump_versioned_json(fields, fields.pop("version"), indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, store_path: Path) -> Self:
        return parse_versioned_json(
            text,
            cls._from_fields,
            name=f"The manifest of {store_path}",
            max_version=FORMAT_VERSION,
            error_type=OutputError,
            remedy="write the store again with another --out",
        )

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], version: int) -> Self:
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
        if scheme := fields["scheme"]:
            fields["scheme"] = import_format(scheme["format"]).Scheme(**scheme)
            fields["scheme"].tile_grid  # noqa: B018 (raises KeyError for an unknown grid)
        # These paths are deleted on overwrite.
        if not all(map(is_inside_store, (*fields.get("files", ()), (scheme or {}).get("imagery_dir", "")))):
            raise ValueError("it lists a file outside the store")
        return cls(**fields, version=version)

    def merge_into(self, existing: Self | None, store_path: Path) -> Self:
        identity = (existing and existing.identity) or self._create_identity(store_path)
        if existing is None:
            return replace(self, identity=identity)
        (west, south, east, north), (coarsest, finest) = existing.bounds, existing.levels
        tags = {
            key: value
            for key, value in self.tags.items()
            if key != OWNER_TAG or (existing.tags.get(key) == value and existing.scheme == self.scheme)
        }
        return replace(
            self,
            tags=tags,
            bounds=(
                min(west, self.bounds[0]),
                min(south, self.bounds[1]),
                max(east, self.bounds[2]),
                max(north, self.bounds[3]),
            ),
            levels=(min(coarsest, self.levels[0]), max(finest, self.levels[1])),
            tiles=None,
            files=tuple(dict.fromkeys(existing.files + self.files)),
            options={**existing.options, **self.options},
            identity=identity,
            unfinished=tuple(dict.fromkeys(existing.unfinished + self.unfinished)),
            enlarged={
                bounds_key: max(
                    self.enlarged.get(bounds_key, level), existing.enlarged.get(bounds_key, level)
                )
                for bounds_key, level in {**existing.enlarged, **self.enlarged}.items()
            },
        )

    def _create_identity(self, store_path: Path) -> str:
        """The ID is reproducible, unless a batch's state could mistake this store for its predecessor."""
        if get_identity_marker(store_path).exists():
            return secrets.token_hex(8)
        return compute_fingerprint(self.bounds, self.levels, self.tags)[:16]


def get_batch_state_directory(store_path: Path) -> Path:
    return store_path.with_name(store_path.name + BATCH_STATE_SUFFIX)


def get_identity_marker(store_path: Path) -> Path:
    """Return the file that exists once a batch's state refers to the `identity` of a store at `store_path`."""
    return get_batch_state_directory(store_path) / "identified"


def is_inside_store(name: str) -> bool:
    path = PureWindowsPath(name)  # splits on both separators
    return not path.anchor and ".." not in path.parts


def format_bounds_key(bounds: Bounds) -> str:
    return json.dumps([round(edge, 9) for edge in bounds])


def contains_bounds(bounds_key: str, other_key: str) -> bool:
    """Return whether the bounds of `bounds_key` contain those of `other_key`."""
    (west, south, east, north), inner = json.loads(bounds_key), json.loads(other_key)
    return west <= inner[0] and south <= inner[1] and east >= inner[2] and north >= inner[3]


def select_provenance_tags(tags: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    return {key: value for key, value in tags.get("", {}).items() if key.upper().startswith("TSDEHAZE")}
