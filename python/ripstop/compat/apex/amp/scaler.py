"""The scale of one loss, and how it follows overflows."""

import math
from collections.abc import Mapping
from typing import Any

from ripstop import _core
from ripstop.compat.apex.errors import ApexError


class LossScaler:
    def __init__(
        self,
        scale: float,
        *,
        dynamic: bool,
        least: float = 0.0,
        most: float = math.inf,
        factor: float = 2.0,
        window: int = 2000,
    ) -> None:
        self.dynamic = dynamic
        # Scripts assign to these two by name.
        self._loss_scale = min(max(scale, least), most) if dynamic else scale
        self._unskipped = 0
        self._rule = factor, window if dynamic else math.inf, least, most

    def loss_scale(self) -> float:
        return self._loss_scale

    def update(self, overflowed: bool) -> None:
        now = self._loss_scale, self._unskipped
        self._loss_scale, self._unskipped = _core.next_loss_scale(*now, overflowed, *self._rule)

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self._loss_scale, "unskipped": self._unskipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not (isinstance(state, Mapping) and state.keys() >= {"loss_scale", "unskipped"}):
            raise ApexError(
                f"a loss scaler's state has 'loss_scale' and 'unskipped', but this is {state!r}."
            )
        self._loss_scale = checked_scale("the saved loss_scale", state["loss_scale"])
        self._unskipped = int(state["unskipped"])


def checked_scale(name: str, value: Any) -> float:
    """Scripts pass their command line's text."""
    try:
        scale = float(value)
    except (TypeError, ValueError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ApexError(f"{name} must be a finite number above 0, but is {value!r}.")
    return scale
