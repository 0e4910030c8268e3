"""PyTorch's reduce operations in terms of the core's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from ripstop import _core
from ripstop._core import ReduceOp
from ripstop.backend.staging import Staging, is_plain, reducible, require_dense_cpu
from ripstop.backend.transport import Transport
from ripstop.errors import UsageError
from ripstop.tensors import DTYPE_NAMES

_PREMUL_SUM = int(dist.ReduceOp.PREMUL_SUM)  # type: ignore[call-overload]
_OPS = {int(getattr(dist.ReduceOp, op.name)): op for op in ReduceOp} | {_PREMUL_SUM: ReduceOp.SUM}


@cache
def _checked(code: int, dtype: torch.dtype) -> ReduceOp:
    name = DTYPE_NAMES.get(reducible(dtype))
    if code not in _OPS or name is None:
        raise UsageError(f"cannot reduce {dtype} by {dist.ReduceOp.RedOpType(code)}.")
    op = _OPS[code]
    if dtype.is_complex and op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise UsageError(f"{op.name} is not defined for complex tensors. Use SUM or AVG.")
    if code == _PREMUL_SUM and not (dtype.is_floating_point or dtype.is_complex):
        raise UsageError(f"PREMUL_SUM is not defined for {dtype}. Convert the tensor.")
    _core.check_reduction(name, op)
    return op


@dataclass(slots=True, init=False)
class Reduction:
    op: ReduceOp
    factor: float | Tensor | None

    def __init__(self, given: dist.ReduceOp, dtype: torch.dtype) -> None:
        code = given.op.value
        self.op = _checked(code, dtype)
        self.factor = given.__getstate__()[1] if code == _PREMUL_SUM else None  # type: ignore[index]

    def all_reduce(self, transport: Transport, timeout_s: float, tensor: Tensor) -> None:
        if tensor.dtype is torch.float32 and self.factor is None and is_plain(tensor):
            transport.all_reduce("all_reduce", timeout_s, tensor, self.op)  # The common case.
            return
        staging = Staging(reducing=True)
        data = staging.write(tensor)
        if self.factor is not None:
            with torch.inference_mode():
                data.mul_(self.factor)
        transport.all_reduce("all_reduce", timeout_s, data, self.op)
        staging.unpack()

    def reduce_scatter(
        self,
        transport: Transport,
        call: str,
        timeout_s: float,
        inputs: Sequence[Tensor | None],
        output: Tensor,
    ) -> None:
        staging = Staging(reducing=True)
        terms = [None if tensor is None else staging.read(tensor) for tensor in inputs]
        if self.factor is not None:
            terms = [None if term is None else term.detach() * self.factor for term in terms]
        transport.reduce_scatter(call, timeout_s, terms, staging.write(output), self.op)
        staging.unpack()

    def check_sparse(self, tensor: Tensor) -> None:
        require_dense_cpu(tensor._values())
        if self.op != ReduceOp.SUM or self.factor is not None:
            raise UsageError("sparse tensors can only be reduced by SUM.")


def sum_sparse(transport: Transport, size: int, timeout_s: float, tensor: Tensor) -> None:
    """Every rank gathers all entries, and adds them up in the same order."""
    call = f"all_reduce of sparse {tensor.dtype} {tuple(tensor.shape)}"

    def gathered(own: Tensor, lengths: Sequence[int]) -> Tensor:
        whole = own.new_empty(sum(lengths), *own.shape[1:])
        transport.all_to_all(call, timeout_s, [own.contiguous()] * size, whole.split(list(lengths)))
        return whole

    own = tensor.detach().coalesce()
    counts = gathered(torch.tensor([own._nnz()], device="cpu"), [1] * size).tolist()
    indices, values = gathered(own.indices().T, counts).T, gathered(own.values(), counts)
    total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
