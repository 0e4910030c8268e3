"""A gradient tape whose gradients are those of all ranks."""

from typing import Any

import tensorflow as tf

from ripstop.compat.horovod.common.basics import Average, ProcessSet, global_process_set
from ripstop.compat.horovod.tensorflow.compression import Compression, Compressor
from ripstop.compat.horovod.tensorflow.gradients import Exchange, note_tuning
from ripstop.errors import UsageError


class DistributedGradientTape(tf.GradientTape):  # type: ignore[misc]
    """Shares all state with `gradtape`, which may have recorded already or be yet to."""

    __slots__ = ("_exchange",)

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: type[Compressor] = Compression.none,
        sparse_as_dense: bool = False,
        op: Any = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: object = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise UsageError(f"gradtape must be a tf.GradientTape, but is {gradtape!r}.")
        note_tuning(device_dense, device_sparse, num_groups, groups)
        self.__dict__ = gradtape.__dict__  # type: ignore[misc]
        how = (compression, sparse_as_dense, op, gradient_predivide_factor, process_set)
        self._exchange = Exchange("DistributedGradientTape", *how)

    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = super().gradient(target, sources, *args, **kwargs)
        return tf.nest.pack_sequence_as(gradients, self._exchange(tf.nest.flatten(gradients)))
