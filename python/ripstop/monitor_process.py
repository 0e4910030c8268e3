"""Where monitors run: in the script's process, or under `ripstop run` in one of their own.

That process runs the script from the top, so a monitor's files, threads and connections are as the
script made them. Where workers train, it follows the event log; then it skips the call like a late
joiner, and so has the trained weights for `on_train_end`.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from ripstop import randomness, session
from ripstop._core import Follower
from ripstop.errors import Dismissed
from ripstop.launchers import torchrun
from ripstop.monitor import Audience, Monitor

_POLL_S = 0.02


class Monitoring:
    """A `fit`'s side of its monitors. This class is for a `fit` that has none."""

    def wait_for_workers(self) -> None:
        """Before the call."""

    def tend(self) -> None:
        """Before each step."""

    def finish(self, steps_done: int) -> None:
        """After the call. It returns once the monitors have ended."""

    def abandon(self) -> None:
        """After an exception."""


class _Following(Monitoring):
    def __init__(self, follower: Follower, audience: Audience) -> None:
        self._follower = follower
        self._audience = audience

    def _load(self) -> None:
        self._audience.restore(self._follower.load())


class InProcess(_Following):
    def __init__(self, follower: Follower, audience: Audience) -> None:
        super().__init__(follower, audience)
        self._load()

    def tend(self) -> None:
        with randomness.preserved():
            self._follower.poll(self._audience)

    def finish(self, steps_done: int) -> None:
        with randomness.preserved():
            self._follower.finish(self._audience, steps_done)

    def abandon(self) -> None:
        self._follower.save(self._audience)


class _InMonitorProcess(InProcess):
    def __init__(self, follower: Follower, audience: Audience, trained: Path) -> None:
        super().__init__(follower, audience)
        self._trained = trained

    def wait_for_workers(self) -> None:
        try:
            while not self._trained.exists():
                self.tend()
                if self._follower.job_ended:
                    raise Dismissed
                time.sleep(_POLL_S)
            self.tend()
        finally:
            self._follower.save(self._audience)


class _InWorker(_Following):
    def __init__(self, follower: Follower, audience: Audience, trained: Path) -> None:
        super().__init__(follower, audience)
        self._trained = trained
        self._worker = session.current().worker

    def tend(self) -> None:
        if self._worker.is_leader():
            self._worker.want_monitor()

    def finish(self, steps_done: int) -> None:
        self._trained.touch()
        session.current().spread_file(self._trained)
        while self._follower.recorded_end() != steps_done:
            self._worker.want_monitor()
            time.sleep(_POLL_S)
        self._load()


class _BesideRankZero(_Following):
    """Under torchrun the monitors run in the first process."""

    def finish(self, steps_done: int) -> None:
        while self._follower.recorded_end() != steps_done:
            time.sleep(_POLL_S)
        self._load()


def for_next_call(monitors: Sequence[Monitor]) -> Monitoring:
    if not monitors:
        return Monitoring()
    current = session.current()
    call = current.worker.calls
    follower, audience = Follower(current.directory, call), Audience(monitors, current.spread_file)
    if not session.under_agent():
        return (_BesideRankZero if torchrun.rank() else InProcess)(follower, audience)
    kind = _InMonitorProcess if current.worker.is_monitor else _InWorker
    return kind(follower, audience, current.scratch_file(f"trained-{call}"))
