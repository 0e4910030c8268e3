"""What `ripstop run` and plain Python have in common."""

import itertools
import os
import sys
from pathlib import Path

from ripstop import _core

STOPPED_STATUS = 3
"""The exit status after `ripstop stop`. Zero would claim that the job had finished."""

DIRECTORY_VARIABLE = "RIPSTOP_RUN_DIR"
DEVICES_VARIABLE = "RIPSTOP_DEVICES"
DEVICES_PER_WORKER_VARIABLE = "RIPSTOP_DEVICES_PER_WORKER"
TOKEN_VARIABLE = "RIPSTOP_TOKEN"

_claimed: set[Path] = set()


def home() -> Path:
    """Where the user's own state is kept, which a cluster's hosts often share."""
    return Path(os.environ.get("RIPSTOP_HOME") or Path.home() / ".ripstop")


def claim_own_folder() -> Path:
    """The folder for a run that this process starts: a new one, or one that RIPSTOP_DIR decides.

    Runs after the first go into numbered folders within it, so a script resumes each of them.
    """
    if not (base := os.environ.get("RIPSTOP_DIR")):
        return _core.new_run_folder(sys.argv[0])
    folders = (Path(base, "" if n == 1 else f"run-{n}") for n in itertools.count(1))
    folder = next(folder for folder in folders if folder not in _claimed)
    _claimed.add(folder)
    return folder


def release_own_folder(folder: Path) -> None:
    """After a run that did not finish, so that the next one resumes it."""
    _claimed.discard(folder)
