"""Runs one named operation on TensorFlow's tensors, eagerly or as nodes of a graph.

A node that waited for other ranks would hold one of TensorFlow's inter-op threads. Ranks run nodes
in different orders, so all their threads could end up waiting for nodes that have no thread to
start on. An operation is therefore two nodes. One submits it and never blocks. The other waits
inside a dataset, whose reading is a stock kernel that takes a thread of its own.
"""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from ripstop.compat.horovod.common import arrays
from ripstop.compat.horovod.common.basics import HorovodInternalError, ProcessSet
from ripstop.compat.horovod.common.operations import Kind, synchronize

_Arrays = Sequence[np.ndarray[Any, Any]]


class FailedOperation(tf.errors.FailedPreconditionError, HorovodInternalError):  # type: ignore[misc]
    """Scripts catch either."""

    def __init__(self, node_def: object, op: object, message: str, *_: object) -> None:
        super().__init__(node_def, op, message)


@dataclass(frozen=True)
class Operation:
    kind: Kind
    name: str | None
    process_set: ProcessSet
    options: dict[str, Any] = field(default_factory=dict)

    def run(self, inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
        """`specs` describe the outputs. An alltoall's second input, if any, is its splits."""
        if not tf.executing_eagerly():
            return self._add_to_graph(inputs, specs)
        # TensorFlow cannot give a view of a bfloat16 scalar.
        values = [np.asarray(x.numpy() if x.shape.rank == 0 else x) for x in inputs]
        try:
            handle = self._submit(values, self.name, blocking=True)
            return [tf.convert_to_tensor(output) for output in synchronize(handle)]
        except HorovodInternalError as error:
            raise FailedOperation(None, None, str(error)) from None

    def _submit(self, inputs: _Arrays, name: str | None, *, blocking: bool = False) -> int:
        options = self.options
        name = None if self.kind == Kind.JOIN else name
        if self.kind == Kind.ALLTOALL and len(inputs) == 2:
            inputs, options = inputs[:1], {"splits": inputs[1]}
        return arrays.submit(
            self.kind, inputs, name, self.process_set, blocking=blocking, **options
        )

    def _add_to_graph(
        self, inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]
    ) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        name = _name_in(graph, self.name or self.kind.name.lower(), self.process_set)

        def begin(*values: np.ndarray[Any, Any]) -> np.int64:
            key = (self.process_set.process_set_id, name)
            return np.int64(_calls.begin(key, lambda: self._submit(values, name)))

        with tf.name_scope(f"Horovod{self.kind.name.title()}"), tf.device("CPU:0"):
            ticket = tf.numpy_function(begin, inputs, tf.int64)
            ticket.set_shape([])
            outputs = _await(ticket, specs)
        # tf.function would make the next operation's start wait for this one's end.
        if graph.experimental_acd_manager is not None:
            graph.experimental_acd_manager.run_independently(outputs[0].op)
        return outputs


_names: weakref.WeakKeyDictionary[tf.Graph, Counter[object]] = weakref.WeakKeyDictionary()


def _name_in(graph: tf.Graph, name: str, process_set: ProcessSet) -> str:
    """Numbers repeats within one function, so a rank that traces it again gets the same names."""
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    counts, key = _names.setdefault(graph, Counter()), (process_set.process_set_id, name)
    counts[key] += 1
    return name if counts[key] == 1 else f"{name}#{counts[key]}"


def _await(ticket: tf.Tensor, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    dtypes = tuple(spec.dtype for spec in specs)
    types = {"output_types": dtypes, "output_shapes": [tf.TensorShape(None)] * len(specs)}
    tickets = tf.raw_ops.TensorDataset(components=[ticket], output_shapes=[[]])
    results = tf.raw_ops.MapDataset(
        input_dataset=tickets,
        other_arguments=[],
        f=_waiter(dtypes),
        use_inter_op_parallelism=False,
        **types,
    )
    outputs = list(tf.raw_ops.DatasetToSingleElement(dataset=results, **types))
    for output, spec in zip(outputs, specs, strict=True):
        output.set_shape(spec.shape)
    return outputs


def _waiter(dtypes: tuple[tf.DType, ...]) -> Any:
    def horovod_wait(ticket: tf.Tensor) -> Any:
        return tf.numpy_function(_calls.end, [ticket], list(dtypes))

    traced = tf.function(horovod_wait, autograph=False)
    function = traced.get_concrete_function(tf.TensorSpec([], tf.int64))
    function.add_to_graph(tf.compat.v1.get_default_graph())
    return function


class _Call:
    """Starts only after `earlier` has ended, since a name can be in flight once."""

    def __init__(self, key: object, submit: Callable[[], int], earlier: "_Call | None") -> None:
        self.key = key
        self._submit, self._earlier = submit, earlier
        self._handle = None if earlier else submit()
        self._lock = threading.Lock()
        self._outcome: _Arrays | Exception | None = None

    def result(self) -> _Arrays:
        with self._lock:
            if self._earlier:
                with suppress(Exception):  # Its own node reports that, unless its step has failed.
                    self._earlier.result()
                self._earlier = None
            if self._outcome is None:
                try:
                    handle = self._submit() if self._handle is None else self._handle
                    self._outcome = synchronize(handle)
                except Exception as error:
                    self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class _Calls:
    """Those between their two nodes. Loops and nested functions repeat a name within one step."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tickets = itertools.count()
        self._by_ticket: dict[int, _Call] = {}
        self._latest: dict[object, _Call] = {}

    def begin(self, key: object, submit: Callable[[], int]) -> int:
        with self._lock:
            call, ticket = _Call(key, submit, self._latest.get(key)), next(self._tickets)
            self._latest[key] = self._by_ticket[ticket] = call
            return ticket

    def end(self, ticket: np.int64) -> _Arrays:
        call = self._by_ticket.pop(int(ticket))
        try:
            return call.result()
        finally:
            with self._lock:
                if self._latest.get(call.key) is call:
                    del self._latest[call.key]


_calls = _Calls()
