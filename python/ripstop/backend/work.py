"""The handles of operations that may not have finished."""

import threading
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ripstop.backend.transport import Transfer
from ripstop.errors import JobFailed, MismatchError

GROUP_FAULTS = (JobFailed, MismatchError)
"""Scripts written for other back ends expect these as DistBackendError."""

_NO_LIMIT = timedelta(0)


class Finished(dist.Work):
    """A collective that has succeeded."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._tensors)
        return future


class Pending(dist.Work):
    """A collective that another thread runs."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._error: Exception | None = None
        self._done = threading.Event()
        self._trigger: Future[None] = Future()

    def finish(self, error: Exception | None) -> None:
        """Wakes those who wait, and runs the callbacks of the futures."""
        self._error = error
        self._done.set()
        self._trigger.set_result(None)

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(
                f"the collective has not finished within {timeout.total_seconds():g} s."
            )
        if self._error is not None:
            raise self._error
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Future[list[Tensor]]:
        # C++, and so DDP, sees the error of a callback, but not that of `set_exception`.
        return self._trigger.then(lambda _: self.result())


class Message(dist.Work):
    """A send or a receive. The thread that asks about it completes it."""

    def __init__(self, transfer: Transfer, timeout_s: float, unpack: Callable[[], None]) -> None:
        super().__init__()
        self._transfer = transfer
        self._timeout_s = timeout_s
        self._unpack = unpack
        self._source: int | None = None

    def is_completed(self) -> bool:
        return self._source is not None or (self._transfer.settled() and self.wait())

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        if self._source is None:
            try:
                self._source = self._transfer.finish(timeout.total_seconds() or self._timeout_s)
            except GROUP_FAULTS as error:
                raise dist.DistBackendError(str(error)) from None
            self._unpack()
        return True

    def source_rank(self) -> int:
        self.wait()
        assert self._source is not None
        return self._source

    _source_rank = source_rank
