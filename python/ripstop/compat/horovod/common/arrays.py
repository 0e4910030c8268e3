"""Named operations on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ripstop import _core
from ripstop.compat.horovod.common import operations
from ripstop.compat.horovod.common.operations import Kind, Operand
from ripstop.compat.horovod.common.process_sets import ProcessSet, global_process_set
from ripstop.errors import UsageError

_LETTERS = {"i": "I", "u": "U", "f": "F"}
_OTHERS = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"}


def _type_name(dtype: np.dtype[Any]) -> str:
    if dtype.name in _OTHERS:
        return _OTHERS[dtype.name]
    if dtype.kind not in _LETTERS or dtype.itemsize > 8 or dtype.name == "float8_e5m2":
        raise UsageError(f"collectives do not take tensors of type {dtype}. Convert the tensor.")
    return f"{_LETTERS[dtype.kind]}{8 * dtype.itemsize}"


def submit(
    kind: Kind,
    arrays: Sequence[ArrayLike],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    **options: Any,
) -> int:
    """As `operations.submit`. The result is a list of new arrays, and an all-to-all's splits.

    That of a join is the last rank.
    """
    inputs = [np.require(array, requirements=["C", "A"]) for array in arrays]
    same_shape = kind in (Kind.ALLREDUCE, Kind.BROADCAST)
    outputs = [np.empty_like(array) for array in inputs] if same_shape else inputs
    operands: list[Operand] = [
        (_type_name(array.dtype), array.shape, array.ctypes.data, output.ctypes.data)
        for array, output in zip(inputs, outputs, strict=True)
    ]

    def finish(operation: _core.Operation) -> list[NDArray[Any]]:
        if same_shape:
            return outputs
        if kind is Kind.JOIN:
            return [np.array(operation.last_rank, np.int32)]
        results = [
            data.view(array.dtype).reshape(shape)
            for array, (data, shape) in zip(inputs, operation.results(), strict=True)
        ]
        if kind is Kind.ALLTOALL:
            results.append(np.array(operation.received, np.int32))
        return results

    return operations.submit(kind, operands, name, process_set, finish, inputs, **options)
