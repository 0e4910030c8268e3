"""What the Trainer remembers. It is carried with the weights."""

import json
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ripstop.step import Step


@dataclass(frozen=True)
class Best:
    """The model at its best validation."""

    epoch: int
    step: int
    value: float
    state_dict: dict[str, Tensor]


class History:
    def __init__(self) -> None:
        self.best: Best | None = None
        self.clear()

    def clear(self) -> None:
        """Starts a new call to `fit`. The best model stays."""
        self.text = "[]"  # The epochs as JSON, ready to go on record as the call's result.
        self._loss_sum = 0.0
        self._weight = 0.0

    def epochs(self) -> list[dict[str, float]]:
        return list(json.loads(self.text))

    def add_step(self, step: Step) -> None:
        if step.weight > 0:
            self._loss_sum += step.weight * step.loss
            self._weight += step.weight

    def end_epoch(self, step: Step, validation: dict[str, float]) -> None:
        loss = self._loss_sum / self._weight if self._weight > 0 else math.nan
        entry = {"epoch": step.epoch, "step": step.index, "loss": loss}
        entry |= {f"val_{name}": value for name, value in validation.items()}
        self.text = json.dumps([*self.epochs(), entry])
        self._loss_sum = self._weight = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": self.text,
            "loss_sum": self._loss_sum,
            "weight": self._weight,
            "best": self.best and vars(self.best),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.text = state["epochs"]
        self._loss_sum = state["loss_sum"]
        self._weight = state["weight"]
        self.best = state["best"] and Best(**state["best"])
