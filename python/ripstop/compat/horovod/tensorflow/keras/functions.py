"""The calls whose signatures in Horovod's Keras package are its own."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import keras
import tensorflow as tf

from ripstop.compat.horovod.common.basics import Average, ProcessSet, global_process_set
from ripstop.compat.horovod.tensorflow import collectives, keras_optimizer
from ripstop.compat.horovod.tensorflow import optimizer as wrappers
from ripstop.compat.horovod.tensorflow.compression import Compression, Compressor
from ripstop.compat.horovod.tensorflow.gradients import Accumulator, Exchange
from ripstop.compat.notices import no_effect

__all__ = [
    "DistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "load_model",
    "reducescatter",
]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Any = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """A new optimizer with the same configuration, and of a subclass of the same class."""
    return wrappers.DistributedOptimizer(
        optimizer,
        name,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
    )


def load_model(
    filepath: str | PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: type[Compressor] = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """The model's optimizer keeps its saved state, and is distributed."""
    if legacy_opts:
        no_effect("legacy_opts", "Keras 3 has one kind of optimizer")
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        how = (compression, False, Average, 1.0, global_process_set)
        exchange = Exchange("DistributedOptimizer", *how)
        keras_optimizer.distribute(optimizer, Accumulator(exchange, 1, average=False))
    return model


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Any = None,
    compression: type[Compressor] = Compression.none,
) -> tf.Tensor:
    return collectives.allreduce(
        value, average, "", "", compression, op, prescale_factor, postscale_factor, name
    )


def allgather(value: Any, name: str | None = None) -> tf.Tensor:
    return collectives.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> tf.Tensor:
    return collectives.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: Any = Average) -> tf.Tensor:
    return collectives.reducescatter(value, op=op, name=name)
