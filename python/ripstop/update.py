"""What the Trainer does with a gradient: unscale, clip, step, and schedule."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ripstop import gradients
from ripstop.errors import UsageError, one_of
from ripstop.metrics import Goal
from ripstop.precision import Precision


class Update:
    def __init__(
        self, optimizers: Sequence[Optimizer], clip_norm: float | None, precision: Precision
    ) -> None:
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise UsageError(f"clip_norm must be a number above 0, but is {clip_norm!r}.")
        self._plain = [optimizer for optimizer in optimizers if not _needs_closure(optimizer)]
        self._with_closure = [optimizer for optimizer in optimizers if _needs_closure(optimizer)]
        self._clip_norm = clip_norm
        self._precision = precision
        if precision.scales and self._with_closure:
            raise UsageError(
                f"{type(self._with_closure[0]).__name__} takes a closure, which cannot be skipped "
                'when fp16 overflows. Use precision="bf16".'
            )

    def apply(self, loss: float, compute_again: Callable[[], float]) -> None:
        """`compute_again` replaces the gradient with that at the present weights."""
        optimizers = self._plain
        if self._precision.scales:
            optimizers = [o for o in optimizers if any(p.grad is not None for p in _trained(o))]
        self._precision.unscale(optimizers)
        for optimizer in optimizers:
            self._clip(optimizer)
        self._precision.step(optimizers)
        for optimizer in self._with_closure:
            optimizer.step(self._closure(optimizer, loss, compute_again))  # type: ignore[arg-type]

    def _clip(self, optimizer: Optimizer) -> None:
        if self._clip_norm is not None:
            gradients.clip_norm(_trained(optimizer), self._clip_norm)

    def _closure(
        self, optimizer: Optimizer, loss: float, compute_again: Callable[[], float]
    ) -> Callable[[], Tensor]:
        ready = [loss]  # The first gradient is there already.

        def closure() -> Tensor:
            value = ready.pop() if ready else compute_again()
            self._clip(optimizer)
            return torch.tensor(value, dtype=torch.float64)

        return closure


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


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
