"""Mixed precision: autocast, and for fp16 a dynamic loss scale."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from ripstop import _core
from ripstop.errors import MismatchError, UsageError, one_of

PrecisionName = Literal["fp32", "bf16", "fp16"]
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GREATEST_SCALE = 2.0**127  # Of float32.


class Precision:
    """Weights, gradients and their sums stay in the model's own type.

    The scale follows only the whole batch's gradient, so all workers agree on it without a word.
    """

    def __init__(self, name: PrecisionName) -> None:
        one_of("precision", name, tuple(_DTYPES))
        self._name = name
        self.scales = name == "fp16"
        self.use_device("cpu")

    def use_device(self, kind: str) -> None:
        """Before training."""
        self._kind = kind
        self._scaler = torch.amp.GradScaler(kind, enabled=self.scales)

    def autocast(self) -> AbstractContextManager[object]:
        dtype = _DTYPES[self._name]
        return nullcontext() if dtype is None else torch.autocast(self._kind, dtype)

    def loss_scale(self) -> float | None:
        return self._scaler.get_scale() if self.scales else None

    def unscale(self, gradients: Sequence[Tensor]) -> bool:
        """Returns whether one of them has overflowed."""
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for gradient in gradients:
            if gradient.dtype == torch.float16:
                raise UsageError('precision="fp16" needs float32 weights. Leave out .half().')
            entries = gradient._values() if gradient.is_sparse else gradient
            groups.setdefault((gradient.device, gradient.dtype), []).append(entries)
        flags = []
        for (device, _), group in groups.items():
            flags.append(torch.zeros((), dtype=torch.float32, device=device))
            inverse = torch.full_like(flags[-1], 1 / self._scaler.get_scale())
            torch._amp_foreach_non_finite_check_and_unscale_(group, flags[-1], inverse)
        return any(flags)

    def adapt(self, overflowed: bool) -> None:
        """Follows an update, or one that was skipped."""
        if not self.scales:
            return
        state = self._scaler.state_dict()
        rule = state["growth_factor"], state["growth_interval"], 0, _GREATEST_SCALE
        now = state["scale"], state["_growth_tracker"]
        scale, clean_steps = _core.next_loss_scale(*now, overflowed, *rule)
        self._scaler.load_state_dict(state | {"scale": scale, "_growth_tracker": clean_steps})

    def state_dict(self) -> dict[str, Any]:
        return {"name": self._name, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["name"] != self._name:
            raise MismatchError(
                f"it was trained with precision={state['name']!r} and this script asks for "
                f"{self._name!r}.\nUse precision={state['name']!r}"
            )
        self._scaler.load_state_dict(state["scaler"])
