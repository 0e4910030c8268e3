"""What the Trainer remembers. It is carried with the weights."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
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
        self.text = "[]"  # The rows as JSON, ready to go on record as the call's result.
        self._sums: dict[str, tuple[float, float]] = {}  # Weighted values, and weights.

    def rows(self) -> list[dict[str, float]]:
        return list(json.loads(self.text))

    def add_step(self, step: Step) -> None:
        for name, (mean, weight) in step._committed().items():
            if weight > 0:
                total, weights = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = total + weight * mean, weights + weight

    def add_row(self, step: Step, validation: dict[str, float]) -> None:
        row = {"epoch": step.epoch, "step": step.index, "loss": math.nan}
        row |= {name: total / weight for name, (total, weight) in self._sums.items()}
        row |= {f"val_{name}": value for name, value in validation.items()}
        self.text = json.dumps([*self.rows(), row])
        self._sums = {}

    def _change_weights(self, change: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
        """By which a stage keeps only its own part of the best model."""
        if self.best is not None:
            self.best = replace(self.best, state_dict=change(self.best.state_dict))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.text, "sums": self._sums, "best": self.best and vars(self.best)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.text = state["rows"]
        self._sums = state["sums"]
        self.best = state["best"] and Best(**state["best"])
