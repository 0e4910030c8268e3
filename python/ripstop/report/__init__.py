"""`ripstop report`: one HTML page that needs no other file, no network and no script."""

import json
from pathlib import Path

from ripstop import _core
from ripstop.errors import StorageError, UsageError
from ripstop.report.page import page


def write_report(directory: Path, path: Path) -> None:
    # src/report/report.h describes the content.
    report = json.loads(_core.read_report(directory).decode(errors="replace"))
    content = page(directory.resolve().name, report).encode()
    try:
        # Renaming would put the page in the place of a device or of the run's own record.
        if path.exists() and (not path.is_file() or path.samefile(directory / "events.jsonl")):
            raise UsageError(f"the report cannot take the place of {path}. Name a file with -o.")
        _core.write_atomically(path.resolve(), content)
    except (OSError, StorageError) as error:
        raise StorageError(f"{error}.\nName another place for the report with -o.") from None
