"""The collectives, with Horovod's signatures.

Name scopes are never part of an operation's name, so `ignore_name_scope` is always met.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ripstop.compat.horovod.common import basics, runtime
from ripstop.compat.horovod.common.basics import Average, ProcessSet, Sum, global_process_set
from ripstop.compat.horovod.common.operations import Kind, reduction
from ripstop.compat.horovod.tensorflow import differentiable
from ripstop.compat.horovod.tensorflow.bridge import Operation
from ripstop.compat.horovod.tensorflow.compression import Compression, Compressor
from ripstop.compat.notices import no_effect
from ripstop.errors import UsageError

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "rank_op",
    "reducescatter",
    "size_op",
]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: Any = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The slices of a `tf.IndexedSlices` are gathered, which stands for their sum."""
    how = (compression, op, prescale_factor, postscale_factor, process_set, name)
    return grouped_allreduce([tensor], average, device_dense, device_sparse, *how)[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: Any = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    name: str | None = None,
    ignore_name_scope: bool = False,
) -> list[Any]:
    on_host(device_dense=device_dense, device_sparse=device_sparse)
    op, factor = reduction(op, average), prescale_factor * postscale_factor
    how = {"op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    dense = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
    sparse = [tensor for tensor in tensors if isinstance(tensor, tf.IndexedSlices)]
    gathered = iter(_reduce_slices(sparse, name, process_set, op, factor))
    reduced = iter(
        _compressed(dense, compression, differentiable.allreduce, name, process_set, **how)
    )
    return [next(gathered if isinstance(t, tf.IndexedSlices) else reduced) for t in tensors]


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Concatenates along the first dimension, in which the ranks may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    inputs = [t[None] if t.shape.rank == 0 else t for t in map(as_tensor, tensors)]
    return list(differentiable.allgather(inputs, name, process_set))


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    return differentiable.broadcast([as_tensor(tensor)], name, process_set, root_rank)[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """With `splits`, returns the output and the splits that were received."""
    splits = None if splits is None else as_tensor(splits)
    output, received = differentiable.alltoall(as_tensor(tensor), splits, name, process_set)
    return output if splits is None else (output, received)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: Any = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    how = (compression, op, process_set, prescale_factor, postscale_factor, name)
    return grouped_reducescatter([tensor], device_dense, *how)[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: Any = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> list[tf.Tensor]:
    on_host(device_dense=device_dense)
    how = {"op": reduction(op), "prescale": prescale_factor, "postscale": postscale_factor}
    return _compressed(tensors, compression, differentiable.reducescatter, name, process_set, **how)


def join() -> tf.Tensor:
    """Stands in for this rank until all have run this. The result is the rank that was last."""
    return Operation(Kind.JOIN, None, global_process_set).run([], [tf.TensorSpec([], tf.int32)])[0]


def rank_op(name: str | None = None) -> tf.Tensor:
    """Like the three that follow, it is read when the graph runs."""
    return _at_run_time(basics.rank, name)


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    def size() -> int:
        if (members := runtime.current().sets.get(process_set_id)) is None:
            raise UsageError(f"no process set has the process_set_id {process_set_id!r}.")
        return len(members.ranks)

    return _at_run_time(size, name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return _at_run_time(basics.local_rank, name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    return _at_run_time(basics.local_size, name)


def on_host(**devices: str) -> None:
    for option, device in devices.items():
        if device and "cpu" not in device.lower():
            no_effect(option, "TensorFlow's tensors travel through the host's memory")


def as_tensor(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise UsageError(
            f"a collective takes numbers, but got a tensor of {tensor.dtype.name}. "
            "Use broadcast_object or allgather_object."
        )
    return tensor


def _at_run_time(read: Callable[[], int], name: str | None) -> tf.Tensor:
    return tf.reshape(tf.numpy_function(lambda: np.int32(read()), [], tf.int32), [], name=name)


def _compressed(
    tensors: Sequence[Any],
    compression: type[Compressor],
    collective: Callable[..., Sequence[tf.Tensor]],
    *args: Any,
    **kwargs: Any,
) -> list[tf.Tensor]:
    packed = [compression.compress(as_tensor(tensor)) for tensor in tensors]
    outputs = collective([tensor for tensor, _ in packed], *args, **kwargs)
    return [compression.decompress(out, ctx) for out, (_, ctx) in zip(outputs, packed, strict=True)]


def _reduce_slices(
    tensors: Sequence[tf.IndexedSlices], name: str | None, ranks: ProcessSet, op: Any, factor: float
) -> list[tf.IndexedSlices]:
    if tensors and op not in (Average, Sum):
        raise UsageError("sparse tensors take only Average and Sum. Use sparse_as_dense=True.")
    values = differentiable.allgather([t.values for t in tensors], name and f"{name}.values", ranks)
    rows = differentiable.allgather([t.indices for t in tensors], name and f"{name}.rows", ranks)
    factor /= len(ranks.ranks) if tensors and op == Average else 1
    if factor != 1:
        values = [_scaled(part, factor) for part in values]
    return [
        tf.IndexedSlices(*parts, tensor.dense_shape)
        for *parts, tensor in zip(values, rows, tensors, strict=True)
    ]


def _scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    if tensor.dtype.is_integer:
        return tf.cast(tf.cast(tensor, tf.float64) * factor, tensor.dtype)
    return tensor * factor
