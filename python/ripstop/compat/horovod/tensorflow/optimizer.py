"""`DistributedOptimizer`, and its wrappers for the optimizers of TensorFlow 1."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ripstop.compat.horovod.common.basics import Adasum, Average, ProcessSet, global_process_set
from ripstop.compat.horovod.tensorflow import keras_optimizer
from ripstop.compat.horovod.tensorflow.compression import Compression, Compressor
from ripstop.compat.horovod.tensorflow.gradients import (
    Accumulator,
    Exchange,
    apply_or_skip,
    note_tuning,
)
from ripstop.errors import UsageError

_Pairs = Iterable[tuple[Any, tf.Variable]]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Any = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wraps an optimizer of `tf.compat.v1.train`, or of Keras."""
    note_tuning(device_dense, device_sparse, num_groups, groups)
    name = name or "DistributedOptimizer"
    how = (compression, sparse_as_dense, op, gradient_predivide_factor, process_set)
    accumulator = Accumulator(
        Exchange(name, *how), backward_passes_per_step, average=average_aggregated_gradients
    )
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return keras_optimizer.distributed_copy(optimizer, accumulator)
    if op != Adasum:
        return _OfGradients(optimizer, accumulator, use_locking)
    if accumulator.passes > 1:
        raise UsageError("with Adasum, backward_passes_per_step must be 1.")
    return _OfUpdates(optimizer, accumulator, use_locking)


class _Wrapper(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Any, accumulator: Accumulator, use_locking: bool) -> None:
        super().__init__(use_locking, accumulator.exchange.name)
        self._optimizer = optimizer
        self._accumulator = accumulator

    def get_slot(self, var: tf.Variable, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class _OfGradients(_Wrapper):
    """Exchanges in `compute_gradients`, so a script clips what all ranks agree on."""

    _due: tf.Tensor | None = None

    def compute_gradients(self, *args: Any, **kwargs: Any) -> _Pairs:
        gradients, variables = zip(*self._optimizer.compute_gradients(*args, **kwargs), strict=True)
        if self._accumulator.passes == 1:
            exchanged = self._accumulator.exchange(gradients)
        else:
            exchanged, self._due = self._accumulator.add(gradients, variables)
        return list(zip(exchanged, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)

        def apply() -> Any:
            return self._optimizer.apply_gradients(pairs, global_step, name)

        def skip() -> Any:
            with tf.control_dependencies(
                [gradient for gradient, _ in pairs if gradient is not None]
            ):
                return tf.no_op() if global_step is None else global_step.assign_add(1)

        return apply() if self._due is None else tf.group(apply_or_skip(self._due, apply, skip))


class _OfUpdates(_Wrapper):
    """Adasum combines what each rank's own optimizer would add to the variables."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: _Pairs, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for gradient, variable in pairs if gradient is not None]
        starts = [tf.raw_ops.DeepCopy(x=variable) for variable in variables]
        with tf.control_dependencies(starts):
            applied = self._optimizer.apply_gradients(pairs, global_step, name)
        with tf.control_dependencies([applied]):
            own = [v.read_value() - start for v, start in zip(variables, starts, strict=True)]
        updates = zip(variables, starts, self._accumulator.exchange(own), strict=True)
        return tf.group([variable.assign(start + update) for variable, start, update in updates])
