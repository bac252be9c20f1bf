"""Per-file results, and the JSON report that stores them."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tsdehaze.core.errors import OutputError, TsdehazeError
from tsdehaze.core.redaction import redact_path, redact_secrets
from tsdehaze.core.version import VERSION
from tsdehaze.pipeline.documents import REPORT_MARK, is_replaceable, is_stream, write_document

FORMAT_VERSION = 1

type Status = Literal["done", "clear", "skipped", "failed", "planned"]


@dataclass(frozen=True)
class Result:
    """`haze` is the mean opacity of the haze (1 - transmission), from 0 to 1, or None if it was not measured."""

    input: str
    output: str
    status: Status
    seconds: float = 0.0
    haze: float | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # format-specific fields from the writer

    def redact(self) -> "Result":
        return replace(
            self,
            input=redact_path(self.input),
            output=redact_path(self.output),
            error=self.error and redact_secrets(self.error),
            warnings=tuple(map(redact_secrets, self.warnings)),
        )


def count_statuses(results: Sequence[Result]) -> dict[str, int]:
    return dict(Counter(result.status for result in results))


def describe_counts(results: Sequence[Result]) -> str:
    return (
        ", ".join(f"{count:,} {status}" for status, count in sorted(count_statuses(results).items()))
        or "No files"
    )


def write_report(
    path: Path,
    results: Sequence[Result],
    model: str | None = None,
    weights: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> None:
    report = {
        "format": REPORT_MARK,
        "version": FORMAT_VERSION,
        "tsdehaze": VERSION,
        "model": model,
        "weights": weights,
        "settings": settings or {},
        "counts": count_statuses(results),
        "files": [asdict(result) for result in results],
    }
    write_document(path, json.dumps(report, indent=1, default=str) + "\n")


def write_failure_report(path: Path, message: str, inputs: object = "", output: object = "") -> None:
    """Write a report with the status "failed", unless `path` is not writable or holds another type of file."""
    names = ", ".join(map(str, inputs)) if isinstance(inputs, list | tuple) else str(inputs)
    with suppress(OutputError, OSError):
        if is_stream(path) or (path.parent.is_dir() and is_replaceable(path, REPORT_MARK)):
            write_report(path, [Result(names, str(output), "failed", error=message).redact()])


@contextmanager
def record_failure(report: object, inputs: object, output: object) -> Iterator[None]:
    """Write a failure report on an exception. An existing report is invalidated first, in case of SIGKILL."""
    if not isinstance(report, str | os.PathLike):
        yield
        return
    path = Path(report)
    if not is_stream(path) and os.path.isfile(path):  # noqa: PTH113
        write_failure_report(path, "The job was started and has not finished.", inputs, output)
    try:
        yield
    except BaseException as error:
        message = str(error) if isinstance(error, TsdehazeError) else f"{type(error).__name__}: {error}"
        write_failure_report(path, message, inputs, output)
        raise
