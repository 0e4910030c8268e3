"""The collectives, with the signatures that Horovod gives them.

A form that ends in `_` works in place. One with `async` returns a handle for `poll` and
`synchronize`, and its tensors must be left alone until then. A `grouped` one takes a list, which
ranks match as a whole. Those that are neither in place nor `async` are differentiable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ripstop.compat.horovod.common.operations import Kind, Reduction, reduction, synchronize
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set
from ripstop.compat.horovod.torch.compression import Compression, Compressor, _check_compressor
from ripstop.compat.horovod.torch.gradients import Call
from ripstop.compat.horovod.torch.submission import run, submit
from ripstop.errors import UsageError


def _compressed(
    call: Call, tensors: Sequence[Tensor], compression: type[Compressor]
) -> list[Tensor]:
    if compression is Compression.none or not all(isinstance(each, Tensor) for each in tensors):
        return list(call(tensors))  # Which refuses all but tensors.
    _check_compressor(compression)
    pairs = [compression.compress(tensor) for tensor in tensors]
    outputs = call([small for small, _ in pairs])
    return [
        compression.decompress(output, context)
        for output, (_, context) in zip(outputs, pairs, strict=True)
    ]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Reduces the ranks' tensors by `op`, which is Average unless given."""
    call = Call(
        Kind.ALLREDUCE, name, process_set, reduction(op, average), prescale_factor, postscale_factor
    )
    return _compressed(call, [tensor], compression)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return run(
        Kind.ALLREDUCE,
        tensor,
        name,
        process_set,
        in_place=True,
        op=reduction(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    return submit(
        Kind.ALLREDUCE,
        tensor,
        name,
        process_set,
        op=reduction(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    return submit(
        Kind.ALLREDUCE,
        tensor,
        name,
        process_set,
        in_place=True,
        op=reduction(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Joins the ranks' tensors along the first dimension, in which they may differ."""
    return Call(Kind.ALLGATHER, name, process_set)([tensor])[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return submit(Kind.ALLGATHER, tensor, name, process_set)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Reduction.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces, and gives each rank a share of the rows. The first ranks get those left over."""
    call = Call(
        Kind.REDUCESCATTER, name, process_set, reduction(op), prescale_factor, postscale_factor
    )
    return _compressed(call, [tensor], compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Reduction.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    return submit(
        Kind.REDUCESCATTER,
        tensor,
        name,
        process_set,
        op=op,
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the tensor of `root_rank`, which is a rank of the whole job."""
    return Call(Kind.BROADCAST, name, process_set, root_rank=root_rank)([tensor])[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return run(Kind.BROADCAST, tensor, name, process_set, in_place=True, root_rank=root_rank)


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return submit(Kind.BROADCAST, tensor, name, process_set, root_rank=root_rank)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return submit(Kind.BROADCAST, tensor, name, process_set, in_place=True, root_rank=root_rank)


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends `splits[r]` rows to rank r. With `splits`, it also returns how many each has sent."""
    output, received = Call(Kind.ALLTOALL, name, process_set, splits=splits)([tensor])
    return output if splits is None else (output, received)


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Its result is always the output and the received splits."""
    return submit(Kind.ALLTOALL, tensor, name, process_set, splits=splits)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    call = Call(
        Kind.ALLREDUCE, name, process_set, reduction(op, average), prescale_factor, postscale_factor
    )
    return _compressed(call, tensors, compression)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return run(
        Kind.ALLREDUCE,
        tensors,
        name,
        process_set,
        grouped=True,
        in_place=True,
        op=reduction(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    return submit(
        Kind.ALLREDUCE,
        tensors,
        name,
        process_set,
        grouped=True,
        op=reduction(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    return submit(
        Kind.ALLREDUCE,
        tensors,
        name,
        process_set,
        grouped=True,
        in_place=True,
        op=reduction(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    return list(Call(Kind.ALLGATHER, name, process_set)(tensors))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return submit(Kind.ALLGATHER, tensors, name, process_set, grouped=True)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Reduction.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    call = Call(
        Kind.REDUCESCATTER, name, process_set, reduction(op), prescale_factor, postscale_factor
    )
    return _compressed(call, tensors, compression)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Reduction.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    return submit(
        Kind.REDUCESCATTER,
        tensors,
        name,
        process_set,
        grouped=True,
        op=op,
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Sums or averages sparse COO tensors. Returns a function that waits for the result."""
    op = reduction(op)
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        raise UsageError("sparse_allreduce_async takes a sparse COO tensor. Use allreduce_async.")
    if op not in (Reduction.Sum, Reduction.Average):
        raise UsageError(f"sparse tensors can be summed or averaged, but op is {op.name}.")
    shape = tensor.shape
    witness = tensor._values().new_empty(0, *shape)  # Has the ranks' shapes compared.
    handle = grouped_allgather_async(
        [tensor._indices().T, tensor._values(), witness], name, process_set
    )

    def wait() -> Tensor:
        indices, values, _ = synchronize(handle)
        if op is Reduction.Average:
            values = values / len(process_set.ranks)
        return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=False)

    return wait
