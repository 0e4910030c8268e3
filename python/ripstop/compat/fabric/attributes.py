"""Gives a state to objects that were never meant to have one: callbacks and loggers."""

import gc
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ripstop import values
from ripstop.errors import UsageError


def capture(owner: object, model: nn.Module, *, but: Collection[str] = ()) -> dict[str, Any]:
    """The attributes that can be carried. Files and parts of the model stay each process's own."""
    of_model = {_memory(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def is_plain(value: object) -> bool:
        tensors: dict[str, Tensor] = {}
        try:
            values.encode(value, "", tensors)
        except (UsageError, RecursionError):
            return False
        return of_model.isdisjoint(map(_memory, tensors.values()))

    attributes = getattr(owner, "__dict__", {}).items()
    return {name: value for name, value in attributes if name not in but and is_plain(value)}


def _memory(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def restore(owner: object, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        vars(owner)[name] = values.refill(vars(owner).get(name), value)


@dataclass
class CarriedScheduler:
    """By its attributes, since a script's own may hold what a state_dict should not."""

    scheduler: LRScheduler

    def state_dict(self) -> dict[str, Any]:
        return capture(self.scheduler, nn.Module())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(self.scheduler, state)


def schedulers_of(optimizer: Optimizer) -> list[CarriedScheduler]:
    """Callbacks step schedulers that FabricModel is never told of, often through a global."""
    gc.collect()
    found = [
        CarriedScheduler(item)
        for item in gc.get_objects()
        if issubclass(type(item), LRScheduler) and getattr(item, "optimizer", None) is optimizer
    ]
    return sorted(
        found, key=lambda c: (type(c.scheduler).__name__, values.encode(c.state_dict(), "", {}))
    )


def blank_scheduler(kind: str, optimizer: Optimizer) -> LRScheduler:
    """Of the class of that name, for `restore` to fill."""
    classes: list[type[LRScheduler]] = [LRScheduler]
    for known in classes:
        classes += known.__subclasses__()
    scheduler = object.__new__(next(c for c in reversed(classes) if c.__name__ == kind))
    scheduler.optimizer = optimizer
    return scheduler
