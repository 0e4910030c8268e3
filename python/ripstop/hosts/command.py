"""Runs a command on a host, through the keeper there."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from ripstop.errors import UsageError

SSH_FAILED = 255
"""The status of a command whose host could not be reached, or was lost. ssh has said why."""

_KEEPER = [sys.executable, "-IS", str(Path(__file__).with_name("keeper.py"))]
# ssh keeps the first value that it gets for an option, so those of the user's command win.
_SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=20"]
_CLOSE_TIMEOUT_S = 5
_OF_THIS_HOST = re.compile(
    r"(SSH|XDG|DBUS|BASH_FUNC|SLURM|OMPI|PMIX?)_.*|(OLD)?PWD|_|SHLVL|SHELL|HOME|USER|LOGNAME|MAIL"
    r"|HOST(NAME)?|DISPLAY|XAUTHORITY|KRB5CCNAME|TMPDIR|RIPSTOP_HOST"
)


def exported_variables() -> dict[str, str]:
    """This process's environment, without what describes its host or its login."""
    return {name: text for name, text in os.environ.items() if not _OF_THIS_HOST.fullmatch(name)}


def is_local(host: str) -> bool:
    """Whether `host` is this host's name or one of its addresses. No name server is asked."""
    own = socket.gethostname().lower()
    if host.lower() in ("localhost", own, own.partition(".")[0]):
        return True
    try:
        family, *_, address = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True


class Command:
    """A command on `host`: over `ssh`, or directly if the host is this one.

    It runs in the working directory's path, in a process group of its own and with no input.
    `variables` are added to the environment that it finds there. They and the arguments travel
    over standard input, so no shell sees them and no process list shows the variables.

    `process` stands for it here. Its `stdout` and `stderr` are as for `subprocess.Popen`. Its
    status is the command's; 128 + N after signal N; 127 if it could not start; or `SSH_FAILED`.
    The whole group is killed when the command ends, on `close`, and however this process ends.
    """

    def __init__(
        self,
        host: str,
        arguments: Sequence[str],
        *,
        variables: Mapping[str, str],
        ssh: Sequence[str] = ("ssh",),
        stdout: int | IO[bytes] | None = None,
        stderr: int | IO[bytes] | None = None,
    ) -> None:
        self.host = host
        line = _KEEPER
        if not is_local(host):
            line = [*ssh, *_SSH_OPTIONS, "--", host, f"exec {shlex.join(_KEEPER)}"]
        try:
            # In a session of its own, it does not get the terminal's Ctrl-C.
            self.process = subprocess.Popen(
                line, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            raise UsageError(f"cannot run {line[0]} to reach {host}: {error.strerror}.") from None
        self._tell(
            {
                "directory": _portable(os.getcwd()),
                "arguments": list(map(_portable, arguments)),
                "variables": {_portable(name): _portable(text) for name, text in variables.items()},
            }
        )

    def send_signal(self, number: int) -> None:
        """Signals the command's process group, if that still exists."""
        self._tell(int(number))

    def close(self) -> None:
        """Kills the command's process group, and waits for that."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(_CLOSE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _tell(self, message: object) -> None:
        assert self.process.stdin is not None
        if not self.process.stdin.closed:
            with suppress(BrokenPipeError):  # The status says why.
                self.process.stdin.write(json.dumps(message).encode() + b"\n")
                self.process.stdin.flush()


def _portable(text: str) -> str:
    """One character for each byte, since the other host may have another locale."""
    return os.fsencode(text).decode("latin-1")
