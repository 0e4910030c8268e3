"""The collectives on lists of dense tensors, with their shapes and Horovod's gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ripstop.compat.horovod.common.basics import Average, Max, Min, ProcessSet, Product, Sum, rank
from ripstop.compat.horovod.common.operations import Kind
from ripstop.compat.horovod.tensorflow.bridge import Operation

_Tensors = Sequence[tf.Tensor]
_NONLINEAR = {Min: tf.reduce_min, Max: tf.reduce_max, Product: tf.reduce_prod}


def allreduce(tensors: _Tensors, name: str | None, ranks: ProcessSet, **how: Any) -> _Tensors:
    def backward(gradients: _Tensors, outputs: _Tensors) -> _Tensors:
        if how["op"] not in _NONLINEAR:
            return allreduce(gradients, _of_gradient(name), ranks, **how)
        totals = allreduce(gradients, _of_gradient(name), ranks, op=Sum)
        return _of_nonlinear(tensors, totals, name, ranks, **how)

    return _run(Operation(Kind.ALLREDUCE, name, ranks, how), tensors, _same(tensors), backward)


def allgather(tensors: _Tensors, name: str | None, ranks: ProcessSet) -> _Tensors:
    def backward(gradients: _Tensors, outputs: _Tensors) -> _Tensors:
        rows = tf.stack([tf.shape(tensor)[0] for tensor in tensors])
        (all_rows,) = allgather([rows[None]], name and f"{name}.rows", ranks)
        starts = tf.reduce_sum(all_rows[: ranks.rank()], axis=0)
        means = allreduce(gradients, _of_gradient(name), ranks, op=Average)
        return [mean[starts[i] : starts[i] + rows[i]] for i, mean in enumerate(means)]

    return _run(Operation(Kind.ALLGATHER, name, ranks), tensors, _any_rows(tensors), backward)


def broadcast(tensors: _Tensors, name: str | None, ranks: ProcessSet, root_rank: int) -> _Tensors:
    def backward(gradients: _Tensors, outputs: _Tensors) -> _Tensors:
        means = allreduce(gradients, _of_gradient(name), ranks, op=Average)
        # A gradient's graph drops what no result depends on, and the root would wait for ever.
        with tf.control_dependencies(means):
            return [tf.identity(m if rank() == root_rank else tf.zeros_like(m)) for m in means]

    operation = Operation(Kind.BROADCAST, name, ranks, {"root_rank": root_rank})
    return _run(operation, tensors, _same(tensors), backward)


def alltoall(
    tensor: tf.Tensor, splits: tf.Tensor | None, name: str | None, ranks: ProcessSet
) -> _Tensors:
    """Returns the output, and how many of its rows came from each rank."""

    def backward(gradients: _Tensors, outputs: _Tensors) -> _Tensors:
        sent, _ = alltoall(gradients[0], outputs[1], _of_gradient(name), ranks)
        return [tf.concat([sent, tf.zeros_like(tensor[tf.shape(sent)[0] :])], 0)]

    specs = [*_any_rows([tensor]), tf.TensorSpec([None], tf.int32)]
    extra = [] if splits is None else [splits]
    return _run(Operation(Kind.ALLTOALL, name, ranks), [tensor], specs, backward, extra)


def reducescatter(tensors: _Tensors, name: str | None, ranks: ProcessSet, **how: Any) -> _Tensors:
    def backward(gradients: _Tensors, outputs: _Tensors) -> _Tensors:
        size = len(ranks.ranks)
        wholes = allgather(gradients, _of_gradient(name), ranks)
        if how["op"] in _NONLINEAR:
            return _of_nonlinear(tensors, [w * size for w in wholes], name, ranks, **how)
        factor = how["prescale"] * how["postscale"] * (size if how["op"] == Sum else 1)
        return [whole * factor for whole in wholes]

    operation = Operation(Kind.REDUCESCATTER, name, ranks, how)
    return _run(operation, tensors, _any_rows(tensors), backward)


def _run(
    operation: Operation,
    tensors: _Tensors,
    specs: Sequence[tf.TensorSpec],
    backward: Callable[[_Tensors, _Tensors], _Tensors],
    constants: _Tensors = (),
) -> _Tensors:
    rank()  # Raises before `init`, also while a graph is only being built.
    if not tensors:
        return []
    if not all(tensor.dtype.is_floating for tensor in tensors):
        return operation.run([*tensors, *constants], specs)

    def with_gradient(*inputs: tf.Tensor) -> tuple[_Tensors, Callable[..., _Tensors]]:
        def gradient(*upstream: Any) -> _Tensors:
            dense = [
                tf.zeros_like(output) if part is None else tf.convert_to_tensor(part)
                for part, output in zip(upstream, outputs, strict=True)
            ]
            return backward(dense, outputs)

        outputs = operation.run([*inputs, *constants], specs)
        return outputs, gradient

    return list(tf.custom_gradient(with_gradient)(*tensors))


def _of_nonlinear(
    tensors: _Tensors, totals: _Tensors, name: str | None, ranks: ProcessSet, **how: Any
) -> _Tensors:
    """The derivative depends on the other ranks' terms, so a tape repeats the fold with all."""
    stacks = allgather([tensor[None] for tensor in tensors], name and f"{name}.terms", ranks)
    with tf.GradientTape() as tape:
        tape.watch(stacks)
        folded = [_NONLINEAR[how["op"]](s * how["prescale"], 0) * how["postscale"] for s in stacks]
    return [gradient[ranks.rank()] for gradient in tape.gradient(folded, stacks, totals)]


def _of_gradient(name: str | None) -> str | None:
    return name and f"{name}.gradient"


def _same(tensors: _Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def _any_rows(tensors: _Tensors) -> list[tf.TensorSpec]:
    rows = tf.TensorShape([None])
    return [tf.TensorSpec(rows.concatenate(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
