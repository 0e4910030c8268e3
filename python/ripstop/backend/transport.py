"""What moves the tensors of a process group."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ripstop._core import ReduceOp

Pieces = Sequence[Tensor | None]
"""One for each rank of the group, with None for nothing."""


class Transfer(Protocol):
    """A send or a receive under way."""

    def settled(self) -> bool:
        """Whether `finish` would end at once."""

    def finish(self, timeout_s: float) -> int:
        """Waits, and returns the rank that sent the message."""


class Transport(Protocol):
    """src/collective/group.h describes the operations. Tensors are contiguous and on the CPU."""

    def all_reduce(self, call: str, timeout_s: float, data: Tensor, op: ReduceOp) -> None: ...

    def reduce_scatter(
        self, call: str, timeout_s: float, inputs: Pieces, output: Tensor, op: ReduceOp
    ) -> None: ...

    def all_to_all(self, call: str, timeout_s: float, inputs: Pieces, outputs: Pieces) -> None: ...

    def send(self, data: Tensor, peer: int, tag: int, timeout_s: float) -> Transfer: ...

    def receive(self, data: Tensor, peer: int | None, tag: int) -> Transfer: ...

    def abort(self, reason: str) -> None: ...

    def close(self) -> None: ...
