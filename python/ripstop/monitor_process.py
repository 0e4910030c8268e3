"""Where monitors run: in the script's process, or under `ripstop run` in one of their own.

That process is a fork of some worker, so nothing has to be pickled. It leaves the worker's process
group, and so survives it. A lock file keeps it single, and any worker starts another if it dies.
"""

import fcntl
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import torch

from ripstop import randomness, runs, session
from ripstop.errors import RipstopError
from ripstop.monitor import Follower, Monitor, replace_text

_POLL_S = 0.02
_CHECK_EVERY_S = 0.2
_MOST_STARTS_AT_THE_END = 3
_GRACE_S = 2


class InProcess:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        follower.load()

    def tend(self) -> None:
        with randomness.preserved():
            self._follower.poll()

    def finish(self, steps_done: int) -> None:
        with randomness.preserved():
            self._follower.finish(steps_done)

    def abandon(self) -> None:
        self._follower.save()


class Apart:
    def __init__(self, follower: Follower, call: int) -> None:
        self._follower = follower
        self._launcher = os.getppid()
        self._lock = runs.scratch_file(f"monitors-{call}.lock")
        self._goal = self._lock.with_suffix(".goal")
        self._error = self._lock.with_suffix(".error")
        self._checked = -_CHECK_EVERY_S

    def tend(self) -> None:
        if time.monotonic() - self._checked >= _CHECK_EVERY_S:
            self._checked = time.monotonic()
            self._start_if_missing()

    def finish(self, steps_done: int) -> None:
        """Waits for `on_train_end`, and takes the monitors' state."""
        replace_text(self._goal, str(steps_done))
        for _ in range(_MOST_STARTS_AT_THE_END + 1):
            with self._lock.open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._follower.load()
            if self._follower.ended_at == steps_done:
                return
            self._start_if_missing()
        raise RipstopError("the monitors' process keeps dying. Look for a crash in a monitor.")

    def _start_if_missing(self) -> None:
        with self._lock.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if self._error.exists():
                raise RipstopError(f"a monitor has failed:\n{self._error.read_text()}")
            # The lock passes to the grandchild, which falls to the launcher.
            if (child := os.fork()) == 0:
                try:
                    os.setsid()
                    parents = os.getpid(), self._launcher
                    if os.fork() == 0:
                        self._serve(parents)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)

    def _serve(self, parents: tuple[int, int]) -> NoReturn:
        follower = self._follower
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            torch.set_num_threads(1)
            orphaned = threading.Event()
            threading.Thread(target=_end_without, args=[parents, orphaned], daemon=True).start()
            follower.load()
            while not (self._goal.exists() or follower.job_ended or orphaned.wait(_POLL_S)):
                follower.poll()
            if self._goal.exists():
                follower.finish(int(self._goal.read_text()))
            else:
                follower.save()
        except BaseException:
            replace_text(self._error, traceback.format_exc().rstrip())
            follower.save()
        finally:
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(0)


def _end_without(parents: tuple[int, int], orphaned: threading.Event) -> None:
    while os.getppid() in parents:
        time.sleep(5 * _POLL_S)
    orphaned.set()
    time.sleep(_GRACE_S)
    os._exit(1)


class Monitoring:
    """A `fit`'s side of its monitors, of which there may be none."""

    def __init__(self, monitors: Sequence[Monitor]) -> None:
        self._monitors = monitors
        self._host: InProcess | Apart | None = None

    def find_call(self) -> None:
        """The `fit`'s call must be the last that the script has begun."""
        if self._monitors and self._host is None:
            current = session.current()
            call = current.worker.calls - 1
            follower = Follower(self._monitors, current.directory, call)
            self._host = Apart(follower, call) if session.under_agent() else InProcess(follower)

    def tend(self) -> None:
        self.find_call()
        if self._host is not None:
            self._host.tend()

    def finish(self, steps_done: int) -> None:
        if self._host is not None:
            self._host.finish(steps_done)

    def abandon(self) -> None:
        if isinstance(self._host, InProcess):  # The other notices by itself if the job ends.
            self._host.abandon()
