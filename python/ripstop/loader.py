"""Processes that load micro-batches ahead of their use.

torch's DataLoader cannot be told that the plan has changed, and passes batches through /dev/shm,
which containers keep small. These loaders take any order at any time, and answer with an anonymous
memory file.
"""

import gc
import io
import os
import pickle
import select
import signal
import socket
import struct
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NoReturn

import torch
from torch import Tensor

from ripstop import _core
from ripstop.errors import RipstopError, whole_number
from ripstop.source import Loaded, Order, Source
from ripstop.tensors import is_dense, memory_of

_OFFSET = struct.Struct("<Q")
_FROZEN_AFTER_S = 5
_Key = tuple[int, int]


class Loader:
    """With no processes, it loads each micro-batch when it is asked for."""

    def __init__(self, source: Source, processes: int) -> None:
        self.source = source
        self._count = whole_number("loader_workers", processes, least=0)
        self._processes: list[_Process] = []
        self._epoch = 0
        self._ordered: dict[_Key, _Process] = {}

    def load(self, order: Order, core: _core.Job) -> Loaded:
        if self._count == 0:
            return self.source.load(order)
        if order.epoch != self._epoch:  # New processes see what the script has done to the data.
            self.close()
            self._epoch = order.epoch
        while len(self._processes) < self._count:
            self._processes.append(_Process(self.source, self._processes))
        wanted = {o.key: o for o in (order, *map(Order.of, core.upcoming(2 * self._count)))}
        for key in [key for key in self._ordered.keys() - wanted if key[0] < order.step_in_epoch]:
            self._ordered.pop(key).cancel(key)
        for upcoming in wanted.values():
            self._place(upcoming)
        loaded = self._ordered.pop(order.key).take(order.key)
        if loaded.following is not None:
            self._place(loaded.following)
        return loaded

    def _place(self, order: Order) -> None:
        if order.key in self._ordered:
            return
        if self.source.streamed:  # The process that has the shard open need not seek.
            process = self._processes[order.shard % self._count]
        else:
            process = min(self._processes, key=lambda process: process.backlog)
        self._ordered[order.key] = process
        process.order(order)

    def close(self) -> None:
        self._ordered.clear()
        while self._processes:
            self._processes.pop().kill()


class _Process:
    """One forked loader, which answers its orders in turn."""

    def __init__(self, source: Source, siblings: Sequence["_Process"]) -> None:
        self._socket: socket.socket
        self._socket, theirs = socket.socketpair()
        self._orders: deque[_Key | None] = deque()  # None where cancelled.
        self._answers: dict[_Key, IO[bytes]] = {}
        self._parent = os.getpid()
        with theirs:
            self._pid = os.fork()
            if self._pid == 0:
                # With these closed, the worker's end alone keeps the loader alive.
                for process in (self, *siblings):
                    process._socket.close()
                _serve(source, theirs)

    @property
    def backlog(self) -> int:
        return len(self._orders) + len(self._answers)

    def order(self, order: Order) -> None:
        self._orders.append(order.key)
        message = memoryview(pickle.dumps(order))
        with suppress(ConnectionError):  # `take` reports a dead loader.
            while message:
                self._wait_for(select.POLLOUT)
                message = message[self._socket.send(message, socket.MSG_DONTWAIT) :]

    def cancel(self, key: _Key) -> None:
        if key in self._answers:
            self._answers.pop(key).close()
        else:
            self._orders[self._orders.index(key)] = None

    def take(self, key: _Key) -> Loaded:
        while key not in self._answers:
            answer = self._receive()
            if (answered := self._orders.popleft()) is None:
                answer.close()
            else:
                self._answers[answered] = answer
        with self._answers.pop(key) as answer:
            loaded, value = _read(answer)
        if not loaded:
            raise value
        return Loaded(*value)

    def _wait_for(self, event: int) -> None:
        """A slow loader may take any time, but one that a signal has stopped would never answer."""
        poller = select.poll()
        poller.register(self._socket, event)
        stopped_s = 0
        while not poller.poll(1000):
            report = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            stopped_s = 0 if report is None else stopped_s + 1
            if stopped_s >= _FROZEN_AFTER_S:
                raise RipstopError(f"loader process {self._pid} has been stopped by a signal.")

    def _receive(self) -> IO[bytes]:
        self._wait_for(select.POLLIN)
        with suppress(ConnectionError):
            for descriptor in socket.recv_fds(self._socket, 1, 1)[1]:
                return open(descriptor, "rb")
        raise RipstopError(
            f"loader process {self._pid} has died. Look for a crash in the data set or for too "
            "little memory; loader_workers=0 loads in the worker itself."
        )

    def kill(self) -> None:
        self._socket.close()
        for answer in self._answers.values():
            answer.close()
        if os.getpid() == self._parent:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _serve(source: Source, connection: socket.socket) -> NoReturn:
    try:
        # A signal to the whole group must leave the worker able to finish its step.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # The worker's garbage may wait for threads that this process lacks.
        torch.set_num_threads(1)
        orders = connection.makefile("rb")
        while True:
            order = pickle.load(orders)
            with open(os.memfd_create("ripstop-batch"), "w+b") as answer:
                try:
                    _write(answer, (True, source.load(order)))
                except Exception as error:
                    _write(answer, (False, _portable(error)))
                socket.send_fds(connection, [b"."], [answer.fileno()])
    finally:
        os._exit(0)


def _portable(error: Exception) -> Exception:
    note = "In a loader process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip()
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy


def _write(file: IO[bytes], value: Any) -> None:
    """Writes the tensors' bytes, then a pickle of the rest, then where that begins."""
    rest = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not Tensor or item.layout != torch.strided or item.is_quantized:
                return None
            tensor = item.detach().resolve_conj().resolve_neg()
            tensor = tensor if is_dense(tensor) else tensor.contiguous()
            offset = file.tell()
            file.write(memory_of(tensor))
            return offset, tensor.shape, tensor.stride(), tensor.dtype

    Pickler(rest, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    file.writelines([rest.getvalue(), _OFFSET.pack(file.tell())])
    file.flush()


def _read(file: IO[bytes]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Tensor:
            offset, shape, strides, dtype = key
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            rest = memory_of(tensor)
            while rest:
                count = os.preadv(file.fileno(), [rest], offset)
                rest, offset = rest[count:], offset + count
            return tensor

    file.seek(-_OFFSET.size, os.SEEK_END)
    file.seek(_OFFSET.unpack(file.read())[0])
    return Unpickler(file).load()
