"""Reduces each gradient as soon as backward has finished it."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ripstop.compat.horovod.common import operations, runtime
from ripstop.compat.horovod.common.operations import Reduction
from ripstop.compat.horovod.common.process_sets import ProcessSet
from ripstop.compat.horovod.torch.collectives import (
    grouped_allreduce_async_,
    sparse_allreduce_async,
)
from ripstop.compat.horovod.torch.compression import Compressor


@dataclass(frozen=True)
class Method:
    """How gradients are reduced."""

    op: Reduction
    compression: type[Compressor]
    predivide: float
    sparse_as_dense: bool
    process_set: ProcessSet

    def is_needed(self) -> bool:
        runtime.current()
        return self.process_set.included() is not False and self.process_set.size() != 1

    def start(self, name: str, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """Reduces dense tensors in place. Returns a function that waits for that."""
        pairs = [self.compression.compress(tensor) for tensor in tensors]
        handle = grouped_allreduce_async_(
            [small for small, _ in pairs],
            name=name,
            op=self.op,
            prescale_factor=1 / self.predivide,
            postscale_factor=self.predivide,
            process_set=self.process_set,
        )

        def wait() -> None:
            operations.synchronize(handle)
            for tensor, (small, context) in zip(tensors, pairs, strict=True):
                result = self.compression.decompress(small, context)
                if result is not tensor:
                    tensor.detach().copy_(result)

        return wait


@dataclass(eq=False)
class _Slot:
    parameter: Tensor
    name: str
    group: list["_Slot"] = field(default_factory=list)
    passes: int = 0
    started: bool = False
    was_sparse: bool = False


_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()
_serials = itertools.count()


class Reducer:
    def __init__(self, method: Method, names: Mapping[Tensor, str], passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self.synchronized = False
        """No gradient has changed since `synchronize`."""
        self.ahead = False
        """The script's next `synchronize` has been done for it."""
        self._serial = next(_serials)
        self._method = method
        self._unwatched = dict(names)
        self._slots: dict[Tensor, _Slot] = {}
        self._waits: dict[str, Callable[[], None]] = {}
        self._runtime = runtime.current()
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)
        _reducers.add(self)
        self.add({})

    @property
    def in_flight(self) -> bool:
        self._follow_init()
        return bool(self._waits)

    def add(self, names: Mapping[Tensor, str]) -> None:
        """Watches these parameters, and any that were frozen until now."""
        self._unwatched.update(names)
        for parameter in [each for each in self._unwatched if each.requires_grad]:
            slot = self._slots[parameter] = _Slot(parameter, self._unwatched.pop(parameter))
            slot.group.append(slot)
            hook = partial(_on_gradient, weakref.ref(self))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def group(self, parameters: Iterable[Tensor]) -> None:
        slots = [self._slots[parameter] for parameter in parameters if parameter in self._slots]
        for slot in slots:
            slot.group = slots

    def count_pass(self, parameter: Tensor) -> None:
        if runtime.active is None or not self._method.is_needed():
            return
        self._follow_init()
        self.synchronized = self.ahead = False
        slot = self._slots[parameter]
        if slot.passes >= self.passes_per_step:
            raise AssertionError(
                f"Gradients were computed more than backward_passes_per_step times "
                f"({self.passes_per_step}) for {slot.name}. Call step() or synchronize() between "
                "them, or raise backward_passes_per_step."
            )
        slot.passes += 1
        if all(each.passes >= self.passes_per_step for each in reversed(slot.group)):
            self._start(slot.group)

    def synchronize(self) -> None:
        """Also reduces what backward has not reached, since it may have on other ranks."""
        if not self._method.is_needed():
            return
        self._follow_init()
        if self.ahead:
            self.synchronized, self.ahead = True, False
            return
        self.add({})
        try:
            for slot in self._slots.values():
                if not slot.started:
                    self._start(slot.group)
            operations.run_all(self._waits.values())
        finally:
            self.reset()
        self.synchronized = True

    def synchronize_ahead(self) -> None:
        if runtime.active is not None and self.in_flight:
            self.synchronize()
            self.synchronized, self.ahead = False, True

    def count_anew(self) -> None:
        if runtime.active is not None and not self.in_flight:
            for slot in self._slots.values():
                slot.passes = 0

    def reset(self) -> None:
        self._waits, self.ahead = {}, False
        for slot in self._slots.values():
            slot.passes, slot.started = 0, False

    def _follow_init(self) -> None:
        """What was begun before a shutdown is void."""
        if self._runtime is not runtime.current():
            self._runtime = runtime.current()
            self.synchronized = False
            self.reset()

    def _start(self, slots: list[_Slot]) -> None:
        dense = []
        for slot in slots:
            slot.started = True
            gradient = self._gradient(slot)
            if gradient.is_sparse:
                self._start_sparse(slot, gradient)
            else:
                dense.append((slot.name, gradient))
        if dense:
            name = self._free_name(dense[0][0])
            self._waits[name] = self._method.start(name, [gradient for _, gradient in dense])

    def _start_sparse(self, slot: _Slot, gradient: Tensor) -> None:
        name = self._free_name(slot.name)
        result = sparse_allreduce_async(gradient, name, self._method.op, self._method.process_set)
        self._waits[name] = lambda: setattr(slot.parameter, "grad", result())

    def _gradient(self, slot: _Slot) -> Tensor:
        parameter = slot.parameter
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if slot.was_sparse else zeros
        if parameter.grad.is_sparse and self._method.sparse_as_dense:
            parameter.grad = parameter.grad.to_dense()
        slot.was_sparse = parameter.grad.is_sparse
        return parameter.grad

    def _free_name(self, parameter_name: str) -> str:
        """The two models of a GAN may well both have a "0.weight", and share a backward pass.

        Ranks that reach them in different orders get different names, and so a stall report.
        """
        name = f"gradient of {parameter_name}"
        rivals = [
            each
            for each in _reducers
            if each._method.process_set is self._method.process_set
            and each._runtime is self._runtime
        ]
        while holder := next((each for each in rivals if name in each._waits), None):
            age = "a later" if holder._serial < self._serial else "an earlier"
            name += f" (of {age} optimizer)"
        return name


def _on_gradient(reducer: "weakref.ref[Reducer]", parameter: Tensor) -> None:
    if (alive := reducer()) is not None:
        alive.count_pass(parameter)


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
