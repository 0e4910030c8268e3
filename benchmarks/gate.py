"""Pauses a job between steps without signals, whichever processes it has at the time."""

import fcntl
from pathlib import Path


class Gate:
    """A file lock that the driver holds to pause the workers, which pass it after each step."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a")

    def shut(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def open(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def pass_through(self) -> None:
        """Sleep for as long as the gate is shut."""
        fcntl.flock(self._file, fcntl.LOCK_SH)
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        """Release the file, which leaves the gate open."""
        self._file.close()
