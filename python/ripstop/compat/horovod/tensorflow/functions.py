"""Broadcasts of variables and of Python objects."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from ripstop.compat.horovod.common import objects
from ripstop.compat.horovod.common.basics import ProcessSet, global_process_set
from ripstop.compat.horovod.tensorflow import differentiable
from ripstop.compat.horovod.tensorflow.collectives import as_tensor, on_host
from ripstop.errors import UsageError

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]


class _GraphOnly(UsageError, RuntimeError):
    """Horovod raises RuntimeError."""


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Assigns the root's values to TensorFlow's or Keras's variables, and returns those."""
    variables = list(variables)
    values = [as_tensor(variable) for variable in variables]
    values = list(differentiable.broadcast(values, name, process_set, root_rank))
    return [variable.assign(value) for variable, value in zip(variables, values, strict=True)]


def broadcast_variables(
    variables: Iterable[Any] | Callable[[], Iterable[Any]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """In a graph, returns the operation to run. `inplace` is always met."""
    listed = variables() if callable(variables) else variables
    assigned = broadcast_(listed, root_rank, "broadcast_variables", process_set)
    return None if tf.executing_eagerly() else tf.group([as_tensor(v) for v in assigned])


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    if tf.executing_eagerly():
        raise _GraphOnly(
            "there are no global variables in eager execution. Use broadcast_variables, or call "
            "tf.compat.v1.disable_v2_behavior() at the top of a TensorFlow 1 script."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Gives every rank the root's variables, once the session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        on_host(device=device)
        self.root_rank = root_rank
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        session.run(self.bcast_op)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Runs at once, outside any graph, and so needs no `session`."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return functools.partial(
        objects.broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return objects.allgather_object(obj, name, process_set)
