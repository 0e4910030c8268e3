"""The session of plain `python train.py`, a notebook or torchrun: a host that is its own worker."""

from __future__ import annotations

import atexit
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from ripstop import _core, devices
from ripstop.display import Display
from ripstop.errors import Dismissed, JobFailed, MismatchError, StepVoided
from ripstop.launchers import torchrun
from ripstop.runs import STOPPED_STATUS, claim_own_folder, release_own_folder
from ripstop.session import Session

if TYPE_CHECKING:
    from ripstop.job import Job

_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class StandaloneSession(Session):
    """Exceptions reach the script as they are. The run ends with the first, or with the process."""

    def __init__(self) -> None:
        settings = _core.RunSettings()
        if torchrun.started_this():
            torchrun.configure(settings)
        else:
            settings.directory = claim_own_folder()
            settings.rules.evict_after = None
        directory = self._folder = settings.directory
        quiet_as = settings.network.name if torchrun.rank() else None
        self._display = Display(directory, shares_process=True, quiet_as=quiet_as)
        self._over = False
        self._left_loop = False
        self._signal: signal.Signals | None = None
        self._seen_exception = _last_unhandled_exception()
        try:
            super().__init__(_core.Worker.standalone(settings, self._display.event), directory)
        except BaseException:
            release_own_folder(directory)
            raise
        atexit.register(self._at_exit)

    def is_over(self) -> bool:
        # A notebook reports an exception and goes on. If it left a loop, that was no `break`.
        error = _last_unhandled_exception()
        if error is not self._seen_exception and self._left_loop:
            self._abandon("the script raised an exception")
        self._seen_exception, self._left_loop = error, False
        return self._over

    def leads(self) -> bool:
        return super().leads() if self.worker.networked else self.in_own_process()

    @contextmanager
    def training(self, job: Job) -> Iterator[None]:
        try:
            with super().training(job), self._stopping_on_signals():
                yield
            if self._signal is not None:
                raise Dismissed
        except GeneratorExit:
            self._left_loop = True
            if self._in_pass:
                atexit.register(self._advise)
                self._abandon("the inner loop did not reach its end")
            raise
        except BaseException as error:
            self.note_exception(error)
            raise
        finally:
            self._display.close()

    @contextmanager
    def passing(self) -> Iterator[None]:
        try:
            with super().passing():
                yield
        except (GeneratorExit, StepVoided):
            raise  # The outer loop may go on, and `training` learns if it does not.
        except BaseException as error:
            self.note_exception(error)
            raise

    def note_exception(self, error: BaseException) -> None:
        if self._over:
            return
        if advice := devices.advice_for(error):
            error.add_note(advice)
        kind = _core.FaultKind.MISMATCH if isinstance(error, MismatchError) else None
        summary = str(error) if kind else f"{type(error).__name__}: {error}"
        self._abandon(summary, kind, quiet=isinstance(error, JobFailed))
        if isinstance(error, Dismissed):
            if self._signal == signal.SIGINT:
                raise KeyboardInterrupt from None
            error.code = STOPPED_STATUS if self._signal is None else 128 + self._signal

    def _abandon(
        self, summary: str, kind: _core.FaultKind | None = None, *, quiet: bool = False
    ) -> None:
        if not self._over:
            self._conclude(self.fail(kind or _core.FaultKind.EXCEPTION, summary), quiet=quiet)

    def _conclude(self, outcome: _core.Outcome | None, *, quiet: bool = False) -> None:
        self._over = True
        release_own_folder(self._folder)
        atexit.unregister(self._at_exit)
        self._display.close()
        if outcome is not None and not quiet:
            self._display.outcome(outcome)

    def _advise(self) -> None:
        """An exception in the script's own inner loop is seen only once it has ended the script."""
        if advice := devices.advice_for(_last_unhandled_exception()):
            self._display.say(advice)

    def _at_exit(self) -> None:
        if not self.in_own_process():
            return
        if _last_unhandled_exception() is not self._seen_exception:
            self._abandon("the script raised the exception above")
            return
        try:
            self._conclude(self.finish())
        except (Dismissed, JobFailed) as error:
            self._abandon(str(error))

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Turns the first Ctrl-C or SIGTERM into a checkpoint, unless the script handles them."""
        taken = {}
        if threading.current_thread() is threading.main_thread():
            taken = {n: h for n, h in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == h}

        def give_back() -> None:
            while taken:
                signal.signal(*taken.popitem())

        def stop(number: int, _: FrameType | None) -> None:
            give_back()
            if not self.in_own_process():
                signal.raise_signal(number)
            self._signal = signal.Signals(number)
            self.worker.request_stop(f"stopped by {self._signal.name}")

        for number in taken:
            signal.signal(number, stop)
        try:
            yield
        finally:
            give_back()


def _last_unhandled_exception() -> object:
    return getattr(sys, "last_value", None)
