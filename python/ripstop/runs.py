"""What `ripstop run` and plain Python have in common."""

import itertools
import re
import time
from pathlib import Path

from ripstop.errors import StorageError

STOPPED_STATUS = 3
"""The exit status after `ripstop stop`. Zero would claim that the job had finished."""


def new_run_folder(script: str) -> Path:
    """Creates a folder under runs/ that no other job has."""
    name = re.sub(r"[^\w-]+", "_", Path(script).stem).strip("_-") or "run"
    base = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (Path("runs", base if n == 1 else f"{base}-{n}") for n in itertools.count(1))
    try:
        Path("runs").mkdir(exist_ok=True)
        return next(folder for folder in folders if _create(folder))
    except OSError as error:
        raise StorageError(
            f"cannot create a run folder under {Path('runs').absolute()}: {error.strerror}. Choose "
            "another place with `ripstop run --dir`, or RIPSTOP_DIR in plain Python."
        ) from None


def _create(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
