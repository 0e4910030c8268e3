"""Runs --host-discovery-script again and again, without ever waiting for it."""

import errno
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ripstop import hosts
from ripstop.display import plain
from ripstop.errors import UsageError
from ripstop.text_files import read_text

_PERIOD_S = 1
_TIME_LIMIT_S = 60


class Discovery:
    def __init__(self, script: str, default_slots: int) -> None:
        self._name = f"the host discovery script {script}"
        try:
            self._line = [os.path.abspath(script)] if Path(script).exists() else shlex.split(script)
        except ValueError as problem:
            raise UsageError(f"cannot run {self._name}: {str(problem).lower()}.") from None
        self._default_slots = default_slots
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        self._begun_at = -float("inf")
        self._hosts: list[hosts.Host] | None = None
        self._complaint = ""

    def latest(self) -> list[hosts.Host]:
        """Raises UsageError if the first run fails. Later ones then leave the list as it was."""
        try:
            self._advance()
        except UsageError as error:
            if self._hosts is None:
                raise
            if self._complaint != str(error):
                self._complaint = str(error)
                print(f"ripstop: {plain(str(error))} The hosts stay as they are.", file=sys.stderr)
        return self._hosts or []

    def close(self) -> None:
        self._end_run()
        self._output.close()

    def _advance(self) -> None:
        elapsed_s = time.monotonic() - self._begun_at
        if self._process is None:
            if elapsed_s >= _PERIOD_S:
                self._begin_run()
        elif (status := self._process.poll()) is not None:
            self._process = None
            if status != 0:
                raise UsageError(f"{self._name} has failed with status {status}.")
            text = read_text(Path(f"/proc/self/fd/{self._output.fileno()}"))
            source = f"the output of {self._name}"
            self._hosts = hosts.parse_host_lines(text, source, default_slots=self._default_slots)
            self._complaint = ""
        elif elapsed_s > _TIME_LIMIT_S:
            self._end_run()
            raise UsageError(f"{self._name} has not ended within {_TIME_LIMIT_S} s.")

    def _begin_run(self) -> None:
        self._begun_at = time.monotonic()
        os.ftruncate(self._output.fileno(), 0)
        os.lseek(self._output.fileno(), 0, os.SEEK_SET)
        try:
            self._process = subprocess.Popen(
                self._line, stdin=subprocess.DEVNULL, stdout=self._output, start_new_session=True
            )
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise UsageError(
                    f"cannot run {self._name}: {error.strerror}. It must be executable, and its "
                    "first line must name a program and have no carriage return."
                ) from None
            self._line = ["/bin/sh", *self._line]  # As a shell runs a file without "#!".
            self._begin_run()

    def _end_run(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
