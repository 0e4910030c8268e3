"""Gives a state to objects that were never meant to have one: callbacks and loggers."""

import gc
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from ripstop import values
from ripstop.errors import UsageError


def capture(owner: object, *, but: Collection[str] = ()) -> dict[str, Any]:
    """The attributes that can be carried. Files, models and the like stay each process's own."""
    attributes = getattr(owner, "__dict__", {}).items()
    return {name: value for name, value in attributes if name not in but and _is_plain(value)}


def _is_plain(value: object) -> bool:
    try:
        values.encode(value, "", {})
    except (UsageError, RecursionError):
        return False
    return not isinstance(value, nn.Parameter)


def restore(owner: object, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        vars(owner)[name] = values.refill(vars(owner).get(name), value)


def schedulers_of(optimizer: Optimizer) -> list[lr_scheduler.LRScheduler]:
    """Callbacks step schedulers that FabricModel is never told of, often through a global."""
    gc.collect()
    found = [
        item
        for item in gc.get_objects()
        if issubclass(type(item), lr_scheduler.LRScheduler)
        and getattr(item, "optimizer", None) is optimizer
    ]
    return sorted(
        found,
        key=lambda item: (type(item).__name__, values.encode(capture(item), "", {})),
    )
