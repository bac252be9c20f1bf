"""Serialisation of JSON objects that carry a format version."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from tsdehaze.core.errors import TsdehazeError


def dump_versioned_json(
    fields: Mapping[str, Any], version: int, *, version_key: str = "version", indent: int | None = None
) -> str:
    return json.dumps({version_key: version, **fields}, indent=indent)


def parse_versioned_json[Result](
    text: str | bytes,
    build: Callable[[dict[str, Any], int], Result],
    *,
    name: object,
    max_version: int,
    error_type: type[TsdehazeError],
    remedy: str = "restore or delete it",
    version_key: str = "version",
) -> Result:
    """Return `build(fields, version)`, where `fields` is the JSON object in `text` without `version_key`.

    Raises `error_type`, naming `name`, if the version exceeds `max_version` or the content is damaged.
    A LookupError, TypeError, ValueError or AttributeError from `build` counts as damage.
    """
    try:
        fields = json.loads(text)
        if (version := fields.pop(version_key)) > max_version:
            raise error_type(
                f"{name} was written by a later version of tsdehaze (format version {version}, "
                f"supported up to {max_version}); upgrade tsdehaze."
            )
        return build(fields, version)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise error_type(f"{name} is damaged ({type(error).__name__}: {error}); {remedy}.") from error
