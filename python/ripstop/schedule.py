"""When the Trainer steps its learning-rate schedulers."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ripstop.errors import one_of
from ripstop.metrics import Goal


class Schedule:
    def __init__(self, given: Any, interval: str) -> None:
        one_of("scheduler_interval", interval, ("step", "epoch"))
        listed = given if isinstance(given, list | tuple) else [given]
        self.schedulers: list[Any] = [item for item in listed if item is not None]
        self.on_plateau = [s for s in self.schedulers if isinstance(s, ReduceLROnPlateau)]
        self._interval = interval

    def after(self, interval: str) -> None:
        for scheduler in self.schedulers if interval == self._interval else ():
            if scheduler not in self.on_plateau:
                scheduler.step()

    def after_validation(self, validation: Mapping[str, float]) -> None:
        for scheduler in self.on_plateau:
            name = "loss" if scheduler.mode == "min" else "accuracy"
            scheduler.step(Goal("ReduceLROnPlateau", name, None).value_in(validation))
