"""Reading `manifest.csv` as spreadsheets save it."""

import csv
import io
from pathlib import Path

from tsdehaze.core.errors import InputError

COLUMNS = ("file", "scene", "source", "terrain", "gsd_m", "haze")
_DELIMITERS = ",;\t|"


def read_manifest(path: Path) -> dict[Path, dict[str, str]]:
    """Return the labels of each row, keyed by the resolved path in its `file` column."""
    try:
        rows = _parse_rows(path.read_text(encoding="utf-8-sig"))
        labels_by_path: dict[Path, dict[str, str]] = {}
        for labels in rows:
            name = labels.pop("file").replace("\\", "/")
            if labels_by_path.setdefault((path.parent / name).resolve(), labels) != labels:
                raise ValueError(f"{name} has two rows with different labels")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as CSV UTF-8.") from error
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as a manifest: {error}; correct or rename it.") from error
    return labels_by_path


def _parse_rows(text: str) -> list[dict[str, str]]:
    """The header is the first row with a `file` cell; it also determines the delimiter."""
    lines = io.StringIO(text).readlines()
    for header_index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = ["_".join(cell.casefold().split()) for cell in cells]
            if "file" in header:
                return _parse_body(lines, header_index, header, delimiter)
    raise ValueError("it has no header row with a `file` column")


def _parse_body(
    lines: list[str], header_index: int, header: list[str], delimiter: str
) -> list[dict[str, str]]:
    if duplicate := next((column for column in COLUMNS if header.count(column) > 1), None):
        raise ValueError(f"it has two `{duplicate}` columns")
    rows = []
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise ValueError(f"line {header_index + 1 + reader.line_num} has more cells than the header")
        row = {column: cell for column, cell in zip(header, cells, strict=False) if column in COLUMNS}
        if delimiter != "," and "gsd_m" in row:
            row["gsd_m"] = row["gsd_m"].replace(",", ".")  # decimal comma
        if row.get("file") and row["file"].casefold() != "file":  # not blank, and not a repeated header
            rows.append(row)
    return rows
