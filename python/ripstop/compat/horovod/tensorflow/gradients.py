"""How a tape or an optimizer combines the ranks' gradients, after one pass or several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ripstop.compat.horovod.common.basics import Average, ProcessSet
from ripstop.compat.horovod.tensorflow.collectives import grouped_allreduce, on_host
from ripstop.compat.horovod.tensorflow.compression import Compressor
from ripstop.compat.notices import no_effect
from ripstop.errors import UsageError, whole_number


@dataclass(frozen=True)
class Exchange:
    name: str
    compression: type[Compressor]
    sparse_as_dense: bool
    op: Any
    predivide: float
    process_set: ProcessSet

    def __post_init__(self) -> None:
        if not self.predivide > 0 or (self.predivide != 1 and self.op != Average):
            raise UsageError(
                "gradient_predivide_factor must be above 0, and 1 unless op is Average, "
                f"but is {self.predivide}."
            )

    def __call__(self, gradients: Sequence[Any]) -> list[Any]:
        """All in one operation. A gradient that is None must be so on every rank."""
        if self.process_set.included() is False:
            return list(gradients)
        present = [gradient for gradient in gradients if gradient is not None]
        reduced = iter(
            grouped_allreduce(
                [tf.convert_to_tensor(g) for g in present] if self.sparse_as_dense else present,
                compression=self.compression,
                op=self.op,
                prescale_factor=1 / self.predivide,
                postscale_factor=self.predivide,
                process_set=self.process_set,
                name=f"{self.name}.gradients",
            )
        )
        return [None if gradient is None else next(reduced) for gradient in gradients]


def note_tuning(device_dense: str, device_sparse: str, num_groups: int, groups: object) -> None:
    on_host(device_dense=device_dense, device_sparse=device_sparse)
    if num_groups or groups:
        no_effect("num_groups" if num_groups else "groups", "all gradients travel as one group")


class Accumulator:
    """Sums each rank's gradients over `passes` calls, and exchanges them in the last."""

    def __init__(self, exchange: Exchange, passes: int, *, average: bool) -> None:
        self.exchange = exchange
        self.passes = whole_number("backward_passes_per_step", passes, least=1)
        self._average = average
        self._sums: dict[int, tf.Variable] = {}
        self._count: tf.Variable | None = None

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], Any]:
        """Returns gradients, and a boolean tensor: whether they are exchanged and to be applied."""
        if self._count is None:
            self._count = _local_variable([], tf.int64)
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        sums = [self._sum_for(variables[place]) for place in places]
        totals = [
            total + tf.convert_to_tensor(gradients[place])
            for place, total in zip(places, sums, strict=True)
        ]
        with tf.control_dependencies(totals):  # Or a session could clear a sum before it reads it.
            due = tf.equal(self._count.assign_add(1) % self.passes, 0)

        def hand_over() -> list[Any]:
            with tf.control_dependencies(_assign(sums, [tf.zeros_like(t) for t in totals])):
                return self.exchange([t / (self.passes if self._average else 1) for t in totals])

        def keep() -> list[Any]:
            with tf.control_dependencies(_assign(sums, totals)):
                return [tf.identity(total) for total in totals]

        results = dict(zip(places, tf.nest.flatten(tf.cond(due, hand_over, keep)), strict=True))
        return [results.get(place) for place in range(len(gradients))], due

    def _sum_for(self, variable: Any) -> tf.Variable:
        if id(variable) not in self._sums:
            self._sums[id(variable)] = _local_variable(variable.shape, variable.dtype)
        return self._sums[id(variable)]


def apply_or_skip(due: tf.Tensor, apply: Callable[[], Any], skip: Callable[[], Any]) -> tf.Tensor:
    def branch(action: Callable[[], Any]) -> tf.Tensor:
        done = action()
        with tf.control_dependencies([] if done is None else [done]):
            return tf.identity(due)

    return tf.cond(due, lambda: branch(apply), lambda: branch(skip))


def _assign(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> list[Any]:
    return [variable.assign(value) for variable, value in zip(variables, values, strict=True)]


def _local_variable(shape: Any, dtype: Any) -> tf.Variable:
    """Neither saved nor broadcast."""
    with tf.init_scope():
        return tf.compat.v1.Variable(
            tf.zeros(shape, tf.as_dtype(dtype).base_dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            name="horovod_accumulator",
            use_resource=True,
        )
