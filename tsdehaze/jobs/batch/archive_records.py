"""Distinguishing a moved or copied archive from another one whose files have the same names.

An output knows its input only by relative path. The state therefore has a record for each archive, and shard, that
has written there: its location, and the fingerprint of each input.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tsdehaze.core.errors import OutputError
from tsdehaze.core.files import translate_os_errors, write_atomically
from tsdehaze.core.object_storage import is_object_url
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json
from tsdehaze.core.work_directory import compute_fingerprint
from tsdehaze.jobs.batch.discovery import Inputs

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Archive:
    """`foreign_stems` are the names in this archive whose outputs another archive has written."""

    identity: str = ""
    foreign_stems: frozenset[str] = frozenset()


class _Record(NamedTuple):
    identity: str
    locations: list[str]
    inputs: dict[str, str]  # fingerprints by stem


def list_locations(inputs: Inputs, out: Path | None, is_store: bool) -> list[str]:
    """Return fingerprints of the archive's absolute path and, if both are local, of its path relative to `out`."""
    if is_object_url(inputs.anchor):
        return [compute_fingerprint(inputs.anchor)]
    # A tree's names are relative to the root. A list of URLs has none, and stands for itself.
    path = inputs.anchor if is_store else inputs.root or os.path.join(inputs.anchor, inputs.relative_source)
    locations = [path]
    with suppress(ValueError):  # another drive
        locations += [os.path.relpath(path, out)] if out else []
    return list(map(compute_fingerprint, locations))


class ArchiveRecords:
    """`fingerprints` is by stem, with None for an input that was not read. `layout` names a new archive."""

    def __init__(
        self,
        directory: Path,
        shard_name: str,
        locations: list[str],
        fingerprints: Mapping[str, str | None],
        layout: object,
    ) -> None:
        self._locations, self._fingerprints = locations, fingerprints
        self._records = {path: _load_record(path) for path in sorted(directory.glob("archive-*.json"))}
        by_identity = defaultdict(list)
        for record in self._records.values():
            by_identity[record.identity].append(record)
        self._own_identities = [
            *(record.identity for record in self._records.values() if set(record.locations) & set(locations)),
            *(identity for identity, records in by_identity.items() if self._is_copy(records)),
        ]
        new_identities = (compute_fingerprint(layout, index) for index in count())
        identity = next(iter(self._own_identities), None) or next(
            candidate for candidate in new_identities if candidate not in by_identity
        )
        stems: dict[bool, set[str]] = {True: set(), False: set()}
        for record in self._records.values():
            stems[record.identity in self._own_identities].update(record.inputs)
        self.archive = Archive(identity, frozenset((stems[False] - stems[True]) & fingerprints.keys()))
        self._path = directory / f"archive-{identity}-{shard_name or 'all'}.json"

    def save_records(self, taken_stems: Set[str]) -> None:
        """`taken_stems` are the outputs that this batch is about to write, which other archives lose."""
        foreign_stems = self.archive.foreign_stems - taken_stems
        previous = self._records.get(self._path)
        # The outputs of deleted inputs stay this archive's.
        inputs = (previous.inputs if previous else {}) | {
            stem: value for stem, value in self._fingerprints.items() if value and stem not in foreign_stems
        }
        updates = {self._path: _Record(self.archive.identity, self._locations, inputs)} if inputs else {}
        for path, record in self._records.items():
            if record.identity not in self._own_identities:
                kept = {stem: value for stem, value in record.inputs.items() if stem not in taken_stems}
                updates[path] = record._replace(inputs=kept)
        for path, record in updates.items():
            if record != self._records.get(path):
                with translate_os_errors(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, dump_versioned_json(record._asdict(), FORMAT_VERSION), durable=True)

    def _is_copy(self, records: list[_Record]) -> bool:
        """Whether most of the recorded inputs are present, and most of those that were read are unchanged."""
        recorded = {item for record in records for item in record.inputs.items()}
        stems = {stem for stem, _ in recorded}
        present = stems & self._fingerprints.keys()
        matches = [(stem, value) in recorded for stem in present if (value := self._fingerprints[stem])]
        return 2 * len(present) > len(stems) and 2 * sum(matches) > len(matches)


def _load_record(path: Path) -> _Record:
    with translate_os_errors(path):
        return parse_versioned_json(
            path.read_bytes(),
            lambda fields, _: _Record(fields["identity"], list(fields["locations"]), dict(fields["inputs"])),
            name=path,
            max_version=FORMAT_VERSION,
            error_type=OutputError,
            remedy="delete it",
        )
