"""A model's buffers, such as BatchNorm's statistics, across the micro-batches of a pass."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ripstop import devices
from ripstop.tensors import is_dense, storable
from ripstop.weights import plain_name


@dataclass(frozen=True)
class Slot:
    """The place of a buffer. Modules may fill it late, or put a new tensor there at any time."""

    name: str
    module: nn.Module
    key: str

    def get(self) -> Tensor | None:
        return self.module._buffers[self.key]

    def set(self, value: Tensor | None) -> None:
        """Copies `value` in, in place if possible, since others may refer to the buffer."""
        current = self.get()
        if value is None:
            self.module._buffers[self.key] = None
        elif current is not None and _fits(target := storable(current), storable(value), current):
            target.copy_(storable(value))
        else:
            neighbour = next(self.module.parameters(), None) if current is None else current
            device = devices.current() if neighbour is None else neighbour.device
            self.module._buffers[self.key] = value.detach().to(device, copy=True)


def _fits(target: Tensor, value: Tensor, buffer: Tensor) -> bool:
    same_kind = target.shape == value.shape and target.dtype == value.dtype
    return same_kind and buffer.grad_fn is None and is_dense(target)


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """All but sparse buffers, which count as constants."""
    for prefix, module in model.named_modules():
        for key, buffer in module._buffers.items():
            if buffer is None or buffer.layout == torch.strided:
                yield Slot(plain_name(f"{prefix}.{key}" if prefix else key), module, key)


def _copies_of(slots: Iterable[Slot]) -> list[tuple[Slot, Tensor | None]]:
    return [(slot, None if (now := slot.get()) is None else now.detach().clone()) for slot in slots]


class BufferCopies:
    """One micro-batch's own, where several are between their forward and backward passes."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._copies = _copies_of(slots)

    def current(self) -> dict[str, Tensor]:
        return {slot.name: copy for slot, copy in self._copies if copy is not None}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, (slot, copy) in enumerate(self._copies):
            self._copies[index] = slot, slot.get()
            slot.module._buffers[slot.key] = copy


class CommittedBuffers:
    """A copy of the buffers, from which every micro-batch of a pass starts."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._copies = _copies_of(slots)

    def current(self) -> dict[str, Tensor]:
        return {slot.name: now for slot, _ in self._copies if (now := slot.get()) is not None}

    def reset(self) -> None:
        for slot, copy in self._copies:
            slot.set(copy)

    def commit(self, buffers: Mapping[str, Tensor]) -> None:
        for slot, _ in self._copies:
            slot.set(buffers.get(slot.name))
