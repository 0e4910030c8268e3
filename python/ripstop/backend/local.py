"""The transport among the ranks of one host: the core's shared memory."""

from dataclasses import dataclass

from torch import Tensor

from ripstop import _core
from ripstop._core import ReduceOp
from ripstop.backend.transport import Pieces, Transfer
from ripstop.tensors import DTYPE_NAMES


def raw(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)


@dataclass
class _Sent:
    rank: int

    def settled(self) -> bool:
        return True

    def finish(self, timeout_s: float) -> int:
        return self.rank


@dataclass
class _Awaited:
    group: _core.Group
    delivery: _core.Delivery
    data: Tensor

    def settled(self) -> bool:
        return self.group.settled(self.delivery)

    def finish(self, timeout_s: float) -> int:
        return self.group.receive(self.delivery, raw(self.data), timeout_s)


class Local:
    def __init__(self, group: _core.Group, rank: int) -> None:
        self._group = group
        self._rank = rank

    def all_reduce(self, call: str, timeout_s: float, data: Tensor, op: ReduceOp) -> None:
        self._group.all_reduce(call, timeout_s, raw(data), DTYPE_NAMES[data.dtype], op)

    def reduce_scatter(
        self, call: str, timeout_s: float, inputs: Pieces, output: Tensor, op: ReduceOp
    ) -> None:
        pieces = list(map(raw, inputs))
        dtype = DTYPE_NAMES[output.dtype]
        self._group.reduce_scatter(call, timeout_s, pieces, raw(output), dtype, op)

    def all_to_all(self, call: str, timeout_s: float, inputs: Pieces, outputs: Pieces) -> None:
        self._group.all_to_all(call, timeout_s, list(map(raw, inputs)), list(map(raw, outputs)))

    def send(self, data: Tensor, peer: int, tag: int, timeout_s: float) -> Transfer:
        self._group.send(peer, tag, raw(data), timeout_s)
        return _Sent(self._rank)

    def receive(self, data: Tensor, peer: int | None, tag: int) -> Transfer:
        return _Awaited(self._group, self._group.post_receive(peer, tag), data)

    def abort(self, reason: str) -> None:
        self._group.abort(reason)

    def close(self) -> None:
        self._group.close()
