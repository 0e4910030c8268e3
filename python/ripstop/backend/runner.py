"""Runs a group's collectives in the order of their calls."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch.distributed as dist
from torch import Tensor

from ripstop.backend.work import GROUP_FAULTS, Finished, Pending

Task = Callable[[], None]


class Runner:
    """Blocking calls run on the caller's thread if nothing is queued, and the rest on its own."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Task, Pending] | None] = SimpleQueue()
        self._unfinished: set[Pending] = set()
        self._turn = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="ripstop-group", daemon=True)
        self._thread.start()

    def run(self, task: Task, tensors: list[Tensor], asynchronous: bool) -> dist.Work:
        if self._stopped:
            raise dist.DistBackendError("this process group has been destroyed.")
        if not asynchronous and not self._unfinished:
            self._perform(task)
            return Finished(tensors)
        work = Pending(tensors)
        self._unfinished.add(work)
        self._queue.put((task, work))
        if threading.current_thread() is self._thread:
            # A future's callback may go on to wait for this work, which no other thread would do.
            while not work.is_completed() and self._serve_one():
                pass
        return work

    def stop(self, timeout_s: float | None = None) -> bool:
        """Takes no more calls. Returns whether those that it has taken finish in time."""
        self._stopped = True
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout_s)
        return not self._unfinished

    def _perform(self, task: Task) -> None:
        try:
            with self._turn:
                task()
        except GROUP_FAULTS as error:
            raise dist.DistBackendError(str(error)) from None

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        if (entry := self._queue.get()) is None:
            return False
        task, work = entry
        failure = None
        try:
            self._perform(task)
        except Exception as error:
            failure = error
        self._unfinished.remove(work)
        work.finish(failure)
        return True
