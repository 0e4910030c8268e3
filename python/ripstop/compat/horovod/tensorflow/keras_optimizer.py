"""Makes an optimizer of Keras 3 exchange its gradients before it applies them."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from ripstop.compat.horovod.tensorflow.gradients import Accumulator, apply_or_skip
from ripstop.errors import UsageError


def distributed_copy(optimizer: Any, accumulator: Accumulator) -> Any:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError(
            "DistributedOptimizer takes an optimizer of Keras 3 or of tf.compat.v1.train, "
            f"but got {optimizer!r}."
        )
    plain = getattr(optimizer, "_plain_class", type(optimizer))
    return distribute(plain.from_config(optimizer.get_config()), accumulator)


def distribute(optimizer: Any, accumulator: Accumulator) -> Any:
    """In place, so that it keeps its state."""
    if keras.backend.backend() != "tensorflow":
        raise UsageError(
            f"Keras runs on {keras.backend.backend()}, but horovod.keras needs TensorFlow. "
            "Set KERAS_BACKEND=tensorflow."
        )
    optimizer.__class__ = _distributed_class(optimizer.__class__)
    vars(optimizer).update(_accumulator=accumulator, _inside_loss_scaling=False)
    return optimizer


def exchange_before_loss_scaling(optimizer: Any) -> None:
    """Under mixed_float16, `compile` puts a LossScaleOptimizer around the distributed one.

    That would skip the exchange on just those ranks whose own gradient has overflowed.
    """
    inner = getattr(optimizer, "inner_optimizer", None)
    if inner is not None and hasattr(inner, "_plain_class"):
        inner.__class__ = inner._plain_class
        distribute(optimizer, vars(inner).pop("_accumulator"))


@functools.cache
def _distributed_class(plain: Any) -> type:
    class Distributed(plain):  # type: ignore[misc]
        _plain_class = plain

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "loss_scale_factor" and value is None:  # A LossScaleOptimizer's only trace.
                object.__setattr__(self, "_inside_loss_scaling", True)
            super().__setattr__(name, value)

        @classmethod
        def from_config(cls, *args: Any, **kwargs: Any) -> Any:
            return plain.from_config(*args, **kwargs)

        def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
            if self._inside_loss_scaling:
                raise UsageError(
                    "a LossScaleOptimizer must be inside the DistributedOptimizer. Write "
                    "hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))."
                )
            apply, accumulator = super().apply, self._accumulator
            if accumulator.passes == 1:
                apply(accumulator.exchange(list(grads)), trainable_variables)
                return
            variables = list(trainable_variables or self._trainable_variables)
            if not self.built:
                with keras.name_scope(self.name):
                    self.build(variables)
            gradients, due = accumulator.add(list(grads), variables)
            inner: Any = getattr(self, "inner_optimizer", self)
            counter = inner._iterations
            apply_or_skip(due, lambda: apply(gradients, variables), lambda: counter.assign_add(1))

    # A saved model then names the plain class, and loads without Horovod.
    Distributed.__name__, Distributed.__qualname__ = plain.__name__, plain.__qualname__
    Distributed.__module__ = plain.__module__
    return Distributed
