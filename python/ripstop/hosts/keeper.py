"""The far end of a `Command`. It runs as a plain file, and needs only the standard library.

Its input is lines of JSON: first what to run, then the numbers of signals to pass on. The end of
the input kills the command.
"""

import fcntl
import json
import os
import signal
import sys
import threading
from contextlib import suppress

_CANNOT_START = 127


def main() -> None:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        sys.exit(_CANNOT_START)
    order = json.loads(line)
    arguments = [text.encode("latin-1") for text in order["arguments"]]
    for name, text in order["variables"].items():
        os.environb[name.encode("latin-1")] = text.encode("latin-1")
    directory = order["directory"].encode("latin-1")

    lifeline, held = os.pipe()
    if (pid := os.fork()) == 0:
        os.setpgid(0, 0)
        _tie_to(lifeline)
        os.close(held)
        _become(arguments, directory)
    with suppress(OSError):
        os.setpgid(pid, pid)  # In both, so that it holds whichever runs first.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: _signal_group(pid, received))
    threading.Thread(target=_pass_signals, args=(pid,), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(held)
    os._exit(status if status >= 0 else 128 - status)


def _tie_to(lifeline: int) -> None:
    """Has the kernel kill this process group when the keeper ends, even by SIGKILL."""
    os.set_inheritable(lifeline, True)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _become(arguments: list[bytes], directory: bytes) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    action = b"enter " + directory
    try:
        os.chdir(directory)
        os.environb[b"PWD"] = directory
        action = b"run " + arguments[0]
        os.execvp(arguments[0], arguments)
    except OSError as error:
        where = f"on {os.uname().nodename}: {error.strerror}".encode()
        os.write(2, b"ripstop: cannot %s %s.\n" % (action, where))
    finally:
        os._exit(_CANNOT_START)


def _pass_signals(pid: int) -> None:
    with suppress(OSError):
        for line in sys.stdin.buffer:
            _signal_group(pid, json.loads(line))
    _signal_group(pid, signal.SIGKILL)


def _signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, number)


if __name__ == "__main__":
    main()
