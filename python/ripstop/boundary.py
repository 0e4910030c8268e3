"""Whether a worker that has failed in the inner loop still holds the last boundary's state."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ripstop.buffers import slots_of
from ripstop.moments import loan_of
from ripstop.state import CarriedState


class BoundaryMark:
    """Notices changes to the state without having copied it.

    A worker that fails in the inner loop can save its state for the retry. But the retry runs the
    step's code before the inner loop again, so whatever that code changed must not be saved.
    """

    def __init__(self, state: CarriedState) -> None:
        self._state = state
        self._groups = [[dict(group) for group in o.param_groups] for o in state.optimizers]
        self._stamp = self._take_stamp()
        self._buffers: list[object] | None = self._buffer_marks()
        self._buffers_changed = False

    def begin_pass(self) -> None:
        """From here on, buffers change with each micro-batch, and are reset after it."""
        if self._buffers is not None:
            self._buffers_changed = self._buffers != self._buffer_marks()
            self._buffers = None

    def rewind(self) -> bool:
        """Undoes changes to the optimizers' groups. Returns whether nothing else has changed."""
        if self._buffers_changed or self._take_stamp() != self._stamp:
            return False
        for optimizer, groups in zip(self._state.optimizers, self._groups, strict=True):
            optimizer.param_groups = groups
        return True

    def _buffer_marks(self) -> list[object]:
        return [_mark(slot.get()) for slot in slots_of(self._state.model)]

    def _take_stamp(self) -> tuple[list[object], bytes]:
        state = self._state
        marks = [_mark(parameter) for parameter in state.parameters().values()]
        for optimizer in state.optimizers:
            # A loan ends as soon as the script looks at the state, let alone changes it.
            for entry in (
                [optimizer.state] if loan_of(optimizer) is not None else optimizer.state.values()
            ):
                marks += map(_mark, entry.values() if isinstance(entry, dict) else [entry])
        objects = [item.state_dict() for item in state.objects.values()]
        stamp = io.BytesIO()
        _Stamper(stamp).dump((objects, state.variables))
        return marks, stamp.getvalue()


def _mark(value: object) -> object:
    """Differs once the value has been replaced, or a tensor has been changed in place."""
    if not isinstance(value, Tensor):
        return id(value)
    address = id(value) if value.is_sparse else value.data_ptr()
    return address, 0 if value.is_inference() else value._version


class _Stamper(pickle.Pickler):
    """Pickle as a fast way to compare plain values. Nothing ever loads its output."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, Tensor):
            content: Any = value.item() if value.ndim == 0 else _mark(value)
        elif isinstance(value, np.ndarray | np.generic):
            content = value.tobytes()
        elif isinstance(value, Mapping):
            content = list(value.items())
        else:
            content = repr(value)
        return tuple, ((content,),)
