"""Versioned JSON and checkpoints."""

import pytest

from tsdehaze.core.array_store import DirectoryArrayStore, MemoryArrayStore
from tsdehaze.core.errors import OutputError
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json


def parse_size(text, **options):
    return parse_versioned_json(
        text,
        lambda fields, version: (fields["size"], version),
        name="a.json",
        max_version=2,
        error_type=OutputError,
        **options,
    )


@pytest.mark.parametrize("version_key", ["version", "format_version"])
def test_versions_up_to_current_are_read_and_later_are_refused(version_key):
    texts = [dump_versioned_json({"size": 7}, version, version_key=version_key) for version in (1, 2, 3)]
    assert [parse_size(text, version_key=version_key) for text in texts[:2]] == [(7, 1), (7, 2)]
    with pytest.raises(OutputError, match=r"a\.json .* later version .* upgrade"):
        parse_size(texts[2], version_key=version_key)


@pytest.mark.parametrize("text", ["", "[]", "1", "{}", '{"version": "1"}', '{"version": 1}', b"\xff{"])
def test_damaged_json_is_refused(text):
    with pytest.raises(OutputError, match=r"a\.json is damaged"):
        parse_size(text)


def test_checkpoint_round_trip(tmp_path):
    for store in (MemoryArrayStore(), DirectoryArrayStore(tmp_path)):
        assert store.load_checkpoint("state") is None
        store.save_checkpoint("state", {"files": ["a.tif"]})
        assert store.load_checkpoint("state") == {"files": ["a.tif"]}


def test_truncated_checkpoint_is_ignored(tmp_path):
    store = DirectoryArrayStore(tmp_path)
    store.save_checkpoint("state", [1, 2, 3])
    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:-1])
    assert store.load_checkpoint("state") is None
