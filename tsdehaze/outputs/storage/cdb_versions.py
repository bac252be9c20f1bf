"""The chain of CDB Versions. A file of one Version hides the file of the same name in its predecessors."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from tsdehaze.core.errors import OutputError
from tsdehaze.outputs.tiling.scheme import read_if_exists

VERSION_FILE = "Metadata/Version.xml"


def list_version_roots(root: Path) -> tuple[Path, ...]:
    """Return `root` and its predecessors, the newest first. Raise OutputError if the chain is broken."""
    roots = [root]
    while name := _read_predecessor_name(roots[-1] / VERSION_FILE):
        predecessor = (roots[-1] / name.replace("\\", "/")).resolve()
        if not predecessor.is_dir():
            raise OutputError(
                f"{roots[-1] / VERSION_FILE} names {name} as its PreviousIncrementalRootDirectory, which does "
                "not exist; correct the path, or make that Version available."
            )
        if any(map(predecessor.samefile, roots)):
            raise OutputError(
                f"{roots[-1] / VERSION_FILE} names {name} as its PreviousIncrementalRootDirectory, which makes "
                "a cycle; correct the path."
            )
        roots.append(predecessor)
    return tuple(roots)


def read_visible_file(roots: Sequence[Path], name: str) -> bytes | None:
    """Return the newest Version's content of `name`, or None if it is missing or an empty file deletes it."""
    return next((data for root in roots if (data := read_if_exists(root / name)) is not None), None) or None


def _read_predecessor_name(path: Path) -> str:
    if (text := read_if_exists(path)) is None:
        return ""
    try:
        node = ElementTree.fromstring(text).find("{*}PreviousIncrementalRootDirectory")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise OutputError(
            f"{path} is damaged ({error}); restore it, since it may name a predecessor."
        ) from error
    return "" if node is None else node.get("name", "").strip()
