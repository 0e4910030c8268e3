"""Takes an optimizer's gradients into a loss scale and out of it, and skips steps that overflow."""

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ripstop.compat.apex.amp.masters import Masters
from ripstop.compat.apex.amp.scaler import LossScaler
from ripstop.compat.apex.errors import ApexError
from ripstop.compat.horovod.torch.optimizer import _Distributed


class Scaling:
    """Amp's part of one optimizer, whose `step` and `zero_grad` it wraps.

    Gradients that are there before a backward pass are scaled where they lie, so that DDP's
    `no_sync` and Horovod's `backward_passes_per_step` still see their sum. Only masters collect
    theirs apart, in fp32.
    """

    def __init__(self, optimizer: Optimizer, *, master_weights: bool) -> None:
        self.masters = Masters(optimizer) if master_weights else None
        self.overflowed = False  # Since the last step, which the next then skips.
        self.scaler: LossScaler | None = None  # Only while the gradients are scaled.
        self._optimizer = optimizer
        self._scale = 1.0
        self._used = False
        _wrap(optimizer, "step", self._step)
        _wrap(optimizer, "zero_grad", self._zero_grad)

    def parameters(self) -> list[Tensor]:
        if self.masters:
            self.masters.adopt()
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _weight_of(self) -> dict[Tensor, Tensor]:
        return self.masters.weight_of if self.masters else {}

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.scaler:  # The script's last pass had delay_unscale.
            unscale([self], self.scaler)
        if self._weight_of():
            self._check_step(has_closure=any(map(callable, (*args, *kwargs.values()))))
        result = None
        if not self.overflowed:
            if self.masters:
                self.masters.follow_weights()
            result = step(*args, **kwargs)
            if self.masters:
                self.masters.write_weights()
        self.overflowed = False
        vars(self._optimizer)["_opt_called"] = True  # Or a scheduler warns after a skipped step.
        for master in self._weight_of():  # `model.zero_grad()` would not reach these.
            master.grad = None
        return result

    def _check_step(self, *, has_closure: bool) -> None:
        if has_closure:
            raise ApexError("with master weights, optimizer.step takes no closure. Use O1.")
        if not self._used and any(w.grad is not None for w in self._weight_of().values()):
            raise ApexError(
                "the master weights have no gradients. Call backward inside "
                "`with amp.scale_loss(loss, optimizer) as scaled_loss:`."
            )

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        zero_grad(*args, **kwargs)
        for weight in self._weight_of().values():
            weight.grad = None
        self.scaler, self._scale = None, 1.0


@torch.no_grad()
def scale(scalings: Sequence[Scaling], scaler: LossScaler) -> None:
    """Before a backward pass."""
    factors: dict[Tensor, float] = {}  # Optimizers may share a parameter.
    for scaling in scalings:
        parameters, weight_of = scaling.parameters(), scaling._weight_of()
        for parameter in parameters:
            weight = weight_of.get(parameter, parameter)
            if weight is not parameter and not scaling.scaler:
                weight.grad = None  # The master has it.
            elif weight.grad is not None and scaling.overflowed:
                weight.grad.zero_()  # Or one overflow would count against each later pass.
            elif weight.grad is not None:
                factors[weight.grad] = scaler.loss_scale() / scaling._scale
        scaling.scaler, scaling._scale, scaling._used = scaler, scaler.loss_scale(), True
    for gradient, factor in factors.items():
        if factor != 1:
            gradient.mul_(factor)


@torch.no_grad()
def unscale(scalings: Sequence[Scaling], scaler: LossScaler) -> bool:
    """After a backward pass. Returns whether it overflowed, which a fixed scale never asks."""
    in_place: dict[Tensor, None] = {}
    for_masters: dict[Tensor, Tensor] = {}
    horovods = [each._optimizer for each in scalings if isinstance(each._optimizer, _Distributed)]
    for optimizer in horovods:
        optimizer._finish_backward()
    for scaling in scalings:
        parameters, weight_of = scaling.parameters(), scaling._weight_of()
        for parameter in parameters:
            gradient = weight_of.get(parameter, parameter).grad
            if gradient is not None and parameter in weight_of:
                for_masters[parameter] = gradient.float()
            elif gradient is not None:
                in_place[gradient] = None
    flags = []
    if scaler.dynamic or scalings[0]._scale != 1:
        flags = _divide([*in_place, *for_masters.values()], scalings[0]._scale)
    for master, gradient in for_masters.items():
        master.grad = gradient if master.grad is None else master.grad.add_(gradient)
    overflowed = scaler.dynamic and any(flags)
    for optimizer in horovods if scaler.dynamic else ():
        overflowed = optimizer._overflowed_anywhere(overflowed)
    scaler.update(overflowed)
    for scaling in scalings:
        scaling.scaler, scaling._scale = None, 1.0
        scaling.overflowed |= overflowed
    return overflowed


def _divide(gradients: Iterable[Tensor], divisor: float) -> list[Tensor]:
    """One pass over the memory. Returns a flag for each device and type: is a value not finite?"""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        values = gradient._values() if gradient.is_sparse else gradient
        values = torch.view_as_real(values) if values.is_complex() else values
        groups[values.device, values.dtype].append(values)
    flags = []
    for (device, _), group in groups.items():
        flag, inverse = torch.tensor([0, 1 / divisor], dtype=torch.float32, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(group, flag, inverse)
        flags.append(flag)
    return flags


def _wrap(optimizer: Optimizer, name: str, wrapper: Callable[..., Any]) -> None:
    """Leaves a bound method with the old one's attributes, as torch's schedulers expect."""
    method = getattr(optimizer, name)

    @functools.wraps(method)
    def wrapped(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(optimizer, name, types.MethodType(wrapped, optimizer))
