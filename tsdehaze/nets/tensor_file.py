"""The safetensors container in plain NumPy, so that training does not depend on the safetensors package."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tsdehaze.core.errors import ModelError
from tsdehaze.core.files import write_atomically
from tsdehaze.core.versioned_json import dump_versioned_json, parse_versioned_json

_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I64": "<i8"}
_METADATA_KEY = "__metadata__"
_VERSION_KEY = "format_version"
_MAX_HEADER_SIZE = 10**7


def write_tensors(
    path: Path, tensors: Mapping[str, np.ndarray], key: str, version: int, metadata: Mapping[str, Any]
) -> None:
    """Store `metadata` and `version` as JSON under `key` in the file's metadata."""
    codes = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
    header: dict[str, Any] = {
        _METADATA_KEY: {key: dump_versioned_json(metadata, version, version_key=_VERSION_KEY)}
    }
    data = bytearray()
    # Sorting by descending item size keeps every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    write_atomically(path, len(text).to_bytes(8, "little") + text + data, durable=True)


def read_tensors[Metadata](
    path: Path, key: str, max_version: int, build: Callable[[dict[str, Any], int], Metadata]
) -> tuple[Metadata, dict[str, np.ndarray]]:
    """Return `build(metadata, version)` and the tensors of a file that `write_tensors` wrote with `key`."""
    remedy = "use a file that `tsdehaze train` wrote"
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_SIZE)))
            metadata = parse_versioned_json(
                header.pop(_METADATA_KEY)[key],
                build,
                name=path,
                max_version=max_version,
                error_type=ModelError,
                remedy=remedy,
                version_key=_VERSION_KEY,
            )
            data = memoryview(bytearray(file.read()))
        return metadata, {
            name: np.frombuffer(data[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]]).reshape(
                entry["shape"]
            )
            for name, entry in header.items()
        }
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read ({error.strerror}); check the path and the permissions."
        ) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged or is not a {key} file; {remedy}.") from error
