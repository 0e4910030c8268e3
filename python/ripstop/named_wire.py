"""The core's `Wire`: Gloo's sends and receives between the hosts of a process set.

A wait for a frozen peer cannot be ended. So a thread of its own waits, and Gloo gets only copies,
which can be abandoned along with that thread.
"""

import ctypes
import queue
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ripstop.errors import JobFailed

Piece = tuple[int, int]
"""An address and a size."""

_Transfer = tuple[str, int, Tensor]
"""Gloo's method, the peer and the bytes."""


class Wire:
    def __init__(self, gloo: Any, ranks: Sequence[int], tag: int) -> None:
        self._ranks = ranks
        self._awaited = ranks[0]
        self._landings: list[tuple[int, Tensor]] = []
        self._batches: queue.SimpleQueue[list[_Transfer] | None] = queue.SimpleQueue()
        self._failures: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, args=(gloo, tag), name="ripstop-wire", daemon=True
        )
        self._thread.start()

    def begin(self, inputs: list[Piece], outputs: list[Piece]) -> None:
        batch: list[_Transfer] = []
        copies: dict[Piece, Tensor] = {}
        self._landings = []
        for rank, (address, size) in zip(self._ranks, outputs, strict=True):
            if size:
                self._landings.append((address, data := _bytes(size)))
                batch.append(("recv", rank, data))
        for rank, (address, size) in zip(self._ranks, inputs, strict=True):
            if size:
                if (address, size) not in copies:
                    copies[address, size] = _bytes(size)
                    ctypes.memmove(copies[address, size].data_ptr(), address, size)
                batch.append(("send", rank, copies[address, size]))
        if batch:
            self._awaited = batch[0][1]
        self._batches.put(batch)

    def finish(self, patience_s: float) -> int | None:
        try:
            failure = self._failures.get(timeout=patience_s)
        except queue.Empty:
            return self._ranks.index(self._awaited)
        if failure is not None:
            raise JobFailed(failure)
        while self._landings:
            address, data = self._landings.pop()
            ctypes.memmove(address, data.data_ptr(), data.nbytes)
        return None

    def close(self) -> None:
        self._batches.put(None)
        self._thread.join(0.2)  # If it is to end at all, it must do so before the interpreter.

    def _serve(self, gloo: Any, tag: int) -> None:
        while (batch := self._batches.get()) is not None:
            self._failures.put(self._carry(gloo, tag, batch))

    def _carry(self, gloo: Any, tag: int, batch: list[_Transfer]) -> str | None:
        works = []
        try:
            for method, rank, data in batch:
                works.append((rank, getattr(gloo, method)([data], rank, tag)))
            for rank, work in works:
                self._awaited = rank
                work.wait()
        except RuntimeError as error:
            return f"rank {rank} died, exited or shut down. Gloo says: {error}"
        return None


def _bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
