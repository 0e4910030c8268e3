"""A torch.distributed group for the workers of an exchange, which can be abandoned at any time.

With a frozen peer, a group's operations never end, and neither does its destructor. So one thread
does all that touches the group, and the training thread only waits for it while the party lasts.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ripstop import _core

_POLL_S = 0.005
_CONNECT_S = 20
_CONNECT_GPUS_S = 180
# The coordinator decides who is dead. This only lets an abandoned group free its memory.
_GROUP_TIMEOUT = timedelta(minutes=30)


class TransferError(Exception):
    """An operation has failed on the way to or from `rank`."""

    def __init__(self, reason: object, rank: int | None = None) -> None:
        super().__init__(str(reason).partition("\n")[0])
        self.rank = rank


class _Notes(Store):
    """What the ranks post through the coordinator, as the store that a group forms over."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._values: dict[str, bytes] = {}
        self._unsent: list[tuple[str, bytes]] = []
        self.closed = False

    def relay(self, party: _core.Party) -> None:
        with self._changed:
            while self._unsent:
                party.post(*self._unsent.pop(0))
            self._values.update(party.collect())
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        with self._changed:
            self._unsent.append((key, value.encode() if isinstance(value, str) else value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or self.check(keys))
        if self.closed:
            raise RuntimeError("the exchange was broken off")


class Connection:
    """With `gpu`, it uses NCCL if each rank has a GPU of its own, and else Gloo."""

    def __init__(self, party: _core.Party, gpu: torch.device | None) -> None:
        self.number = party.number
        self.uses_nccl = False
        self._group: Any = None
        self._notes = _Notes()
        self._tasks: queue.SimpleQueue[Callable[[Any], None] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._sends: queue.SimpleQueue[tuple[dist.Work, object] | None] | None = None
        threading.Thread(target=self._serve, name="ripstop-exchange", daemon=True).start()
        rank, size, address = party.rank, party.size, party.address
        limit_s = _CONNECT_S if gpu is None else _CONNECT_GPUS_S
        self.run(party, lambda _: self._form(rank, size, address, gpu), limit_s=limit_s)

    @property
    def closed(self) -> bool:
        return self._notes.closed

    def run(
        self, party: _core.Party, task: Callable[[Any], None], *, limit_s: float | None = None
    ) -> None:
        """Calls `task` with the group. Whatever it raises, the connection is closed after it."""
        started = time.monotonic()
        self._tasks.put(task)
        try:
            while True:
                with suppress(queue.Empty):
                    if (error := self._results.get(timeout=_POLL_S)) is not None:
                        raise error
                    self._notes.relay(party)
                    return
                if party.disbanded():
                    raise TransferError("the exchange was broken off")
                if limit_s is not None and time.monotonic() - started > limit_s:
                    raise TransferError(f"they have not connected in {limit_s} s")
                self._notes.relay(party)
        except BaseException:
            self.close()
            raise

    def wait(self, work: dist.Work) -> None:
        """For a task. NCCL's own wait would make the training stream wait for a dead peer."""
        while self.uses_nccl and not work.is_completed():
            if self.closed:
                raise TransferError("the exchange was broken off")
            time.sleep(0)
        work.wait()

    def see_through(self, send: dist.Work, memory: object) -> None:
        """For a task that does not wait for its send. If that fails, the receiver says so."""
        if self._sends is None:
            self._sends = queue.SimpleQueue()
            threading.Thread(target=_see_through, args=[self._sends], daemon=True).start()
        self._sends.put((send, memory))

    def close(self) -> None:
        if self.closed:
            return
        self._notes.close()
        self._tasks.put(None)
        if self.uses_nccl and self._group is not None:
            # It ends the kernels that wait for a peer, but may itself never return.
            threading.Thread(target=self._group.abort, daemon=True).start()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            failure: BaseException | None = None
            try:
                task(self._group)
            except Exception as error:
                from_group = isinstance(error, RuntimeError)
                out_of_memory = isinstance(error, torch.OutOfMemoryError)
                failure = TransferError(error) if from_group and not out_of_memory else error
            if failure is None:
                del task  # The training thread is about to use its memory again.
            self._results.put(failure)
            if failure is not None:
                break
        if self._sends is not None:
            self._sends.put(None)
        self._group = None

    def _form(self, rank: int, size: int, address: str, gpu: torch.device | None) -> None:
        notes = self._notes
        usable = gpu is not None and dist.is_nccl_available()
        notes.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(gpu).uuid) if usable else "")
        gpus = {notes.get(f"gpu/{other}") for other in range(size)}
        self.uses_nccl = len(gpus) == size and b"" not in gpus
        if self.uses_nccl:
            self._group = _nccl(notes, rank, size, address, gpu)
            self._group.eager_connect_single_device(gpu)  # From here on, `close` can abort it.
        else:
            self._group = gloo_group(notes, rank, size, address)


def _see_through(sends: "queue.SimpleQueue[tuple[dist.Work, object] | None]") -> None:
    while (send := sends.get()) is not None:
        with suppress(RuntimeError):
            send[0].wait()
        del send


def gloo_group(notes: Store, rank: int, size: int, address: str) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [backend.create_device(hostname=address)]
    options._timeout = _GROUP_TIMEOUT
    return backend(notes, rank, size, options)


def _nccl(notes: Store, rank: int, size: int, address: str, gpu: torch.device | None) -> Any:
    # By default PyTorch ends the process when a peer fails.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    os.environ["TORCH_NCCL_PROPAGATE_ERROR"] = "0"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={_core.interface_of(address)}")
    torch.cuda.set_device(gpu)
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = _GROUP_TIMEOUT
    options.config.blocking = 0  # Only such a communicator can be aborted while it forms.
    return backend(notes, rank, size, options)


class Connections:
    """A worker's one connection, which is replaced when its party is."""

    def __init__(self) -> None:
        self._current: Connection | None = None

    def use(
        self, party: _core.Party, action: Callable[[Connection], None], gpu: torch.device | None
    ) -> str | None:
        """Returns why the exchange has failed, if it has."""
        try:
            current = self._current
            if current is not None and current.number != party.number:
                current.close()
            if current is None or current.closed:
                current = self._current = Connection(party, gpu)
            action(current)
        except TransferError as error:
            if error.rank is not None:
                party.blame(error.rank)
            return str(error)
        return None
