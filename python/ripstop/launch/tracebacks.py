"""Gives a rank's fatal exception to the launcher, which shows the first and not its echoes."""

import os
import sys
from contextlib import suppress
from types import TracebackType

_SOCKET = 3
_MOST_BYTES = 1 << 20


def hand_to_launcher() -> None:
    """Does nothing unless this process is the very one that the launcher has started."""
    rank = os.getpid()
    if os.environ.get("RIPSTOP_LAUNCH_PARENT") != str(os.getppid()) or os.getpgrp() != rank:
        return
    socket = _identity()
    plain_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        # Some programs call the hook themselves, and go on.
        is_fatal = getattr(sys, "last_value", None) is error and not sys.flags.inspect
        if is_fatal and os.getpid() == rank and socket is not None and _identity() == socket:
            with suppress(OSError):
                return _send(error)
        plain_hook(kind, error, frames)

    sys.excepthook = hook


def _identity() -> tuple[int, int] | None:
    try:
        status = os.fstat(_SOCKET)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _send(error: BaseException) -> None:
    import traceback

    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace")
    frame = text[:_MOST_BYTES]
    with open(_SOCKET, "wb", closefd=False) as launcher:
        launcher.write(len(frame).to_bytes(4, "little") + frame)
