"""Named operations on tensors of any strides and device, without gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ripstop import _core
from ripstop.backend.staging import is_plain
from ripstop.compat.horovod.common import operations
from ripstop.compat.horovod.common.operations import Kind, Operand, Reduction
from ripstop.compat.horovod.common.process_sets import ProcessSet
from ripstop.errors import UsageError
from ripstop.tensors import DTYPE_NAMES, packed

_TYPES = {dtype: name for dtype, name in DTYPE_NAMES.items() if not dtype.is_complex}
_LINEAR = (Reduction.Sum, Reduction.Average)


def _on_host(kind: Kind, tensor: Tensor, op: int) -> Tensor:
    """Real numbers in plain memory: the tensor itself, or else a view or a copy."""
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{kind.name.lower()} takes tensors, but got a {type(tensor).__name__}.")
    if tensor.layout is not torch.strided:
        raise UsageError(
            f"{kind.name.lower()} takes dense tensors, but got a {tensor.layout} one. Use "
            "sparse_allreduce_async, or to_dense()."
        )
    if tensor.is_cpu and tensor.dtype in _TYPES and is_plain(tensor):
        return tensor
    if not tensor.is_complex():
        return packed("the tensor", tensor)
    if op not in _LINEAR:
        raise UsageError("complex tensors can only be reduced by hvd.Sum and hvd.Average.")
    numbers = tensor.detach().resolve_conj()
    if kind is Kind.ALLGATHER:
        numbers = torch.atleast_1d(numbers)
    elif kind in (Kind.ALLTOALL, Kind.REDUCESCATTER) and not numbers.ndim:
        raise UsageError(f"{kind.name.lower()}: a scalar has no rows to share out.")
    return packed("the tensor", torch.view_as_real(numbers))


def _like(original: Tensor, output: Tensor) -> Tensor:
    if original.is_complex():
        output = torch.view_as_complex(output).clone()  # Autograd would not let a view be changed.
    return output if original.is_cpu else output.to(original.device)


def _written_back(original: Tensor, output: Tensor) -> Tensor:
    if output is not original:
        with torch.inference_mode():  # Allows a write to any tensor.
            original.copy_(_like(original, output))
    return original


def _adopt(data: Any, shape: list[int], dtype: torch.dtype) -> Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.from_numpy(data).untyped_storage()
    empty = torch.empty(0, dtype=dtype, device="cpu")
    return empty.set_(storage, 0, shape)  # type: ignore[call-overload, no-any-return]


def submit(
    kind: Kind,
    given: Tensor | Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    *,
    grouped: bool = False,
    in_place: bool = False,
    op: int = Reduction.Sum,
    **options: Any,
) -> int:
    """As `operations.submit`. The result is a tensor, or a list of them if `grouped`."""
    if grouped and not (isinstance(given, Sequence) and given):
        raise UsageError(f"a grouped {kind.name.lower()} takes a list of at least one tensor.")
    tensors: list[Any] = list(given) if grouped else [given]
    same_shape = kind is Kind.ALLREDUCE or kind is Kind.BROADCAST
    inputs, outputs = [], []
    operands: list[Operand] = []
    for tensor in tensors:
        plain = _on_host(kind, tensor, op)
        output = torch.empty_like(plain) if same_shape and not in_place else plain
        inputs.append(plain.untyped_storage())  # A script may point its tensor elsewhere.
        outputs.append(output)
        operands.append((_TYPES[plain.dtype], plain.shape, plain.data_ptr(), output.data_ptr()))

    def finish(operation: _core.Operation) -> Any:
        ready = outputs
        if not same_shape:
            pairs = zip(operation.results(), outputs, strict=True)
            ready = [_adopt(data, shape, plain.dtype) for (data, shape), plain in pairs]
        results = list(map(_written_back if in_place else _like, tensors, ready))
        if kind is Kind.ALLTOALL:
            return results[0], torch.tensor(operation.received, dtype=torch.int32, device="cpu")
        return results if grouped else results[0]

    return operations.submit(kind, operands, name, process_set, finish, inputs, op=op, **options)


def run(kind: Kind, given: Tensor | Sequence[Tensor], *arguments: Any, **options: Any) -> Any:
    """Submits and waits."""
    return operations.synchronize(submit(kind, given, *arguments, blocking=True, **options))
