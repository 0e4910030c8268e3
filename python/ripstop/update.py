"""What the Trainer does with a gradient: unscale, clip, step, and schedule."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ripstop import fused, gradients
from ripstop.errors import UsageError, one_of
from ripstop.metrics import Goal
from ripstop.precision import Precision
from ripstop.step import Step


class Update:
    """Takes the fused path where it can, and else the general one, through `optimizer.step`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        clip_norm: float | None,
        precision: Precision,
        *,
        meddling: fused.Meddling,
        fuse: bool,
    ) -> None:
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise UsageError(f"clip_norm must be a number above 0, but is {clip_norm!r}.")
        self._plain = [optimizer for optimizer in optimizers if not _needs_closure(optimizer)]
        self._with_closure = [optimizer for optimizer in optimizers if _needs_closure(optimizer)]
        self._optimizers = optimizers
        self._fused = fused.FusedUpdate(optimizers) if fuse else None
        self._meddling = meddling
        self._hindrance = ""
        self._logged: str | None = None
        self._clip_norm = clip_norm
        self._precision = precision
        if precision.scales and self._with_closure:
            raise UsageError(
                f"{type(self._with_closure[0]).__name__} takes a closure, which cannot be skipped "
                'when fp16 overflows. Use precision="bf16".'
            )

    def begin_call(self) -> None:
        self._logged = None

    def prepare(self, step: Step) -> None:
        """Before the step's inner loop."""
        if self._fused is None:
            self._hindrance = "the Trainer has fused=False"
        elif step._plan.on_devices:
            self._hindrance = "the model is not on the CPU"
        else:
            self._hindrance = self._meddling.find_in(self._optimizers) or fused.hindrance_in(
                self._optimizers
            )
        step._fused = not self._hindrance
        step._loss_scale = self._precision.loss_scale()

    def apply(self, step: Step, compute_again: Callable[[], float]) -> None:
        """`compute_again` replaces the gradient with that at the present weights."""
        core, sums = step._loop.core, step._loop.gradients
        step._fused = False  # A callback may repeat the inner loop.
        if not self._hindrance and sums.any_sparse(core):
            self._hindrance = "a gradient is sparse"
            sums.assign(core)
        if self._logged != self._hindrance:
            core.log_update_path(self._hindrance)
            self._logged = self._hindrance
        if self._fused is None or self._hindrance:
            self._apply_generally(step.loss, compute_again)
            return
        updated, overflowed = self._fused.apply(
            core, sums.trained(), self._clip_norm, step._loss_scale
        )
        if updated or overflowed:
            self._precision.adapt(overflowed)

    def _apply_generally(self, loss: float, compute_again: Callable[[], float]) -> None:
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
