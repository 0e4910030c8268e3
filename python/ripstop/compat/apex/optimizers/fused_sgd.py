"""SGD with momentum."""

from collections.abc import Sequence
from typing import Any

import torch

from ripstop import _core
from ripstop.compat.apex.errors import ApexError
from ripstop.compat.apex.optimizers.base import FusedOptimizer, Group, Operands, columns
from ripstop.compat.notices import no_effect


class FusedSGD(FusedOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ApexError("nesterov needs a momentum above 0, and no dampening.")
        if not materialize_master_grads:
            no_effect("materialize_master_grads", "master weights always get their gradients")
        super().__init__(
            params,
            **({} if lr is None else {"lr": lr}),
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            wd_after_momentum=wd_after_momentum,
            set_grad_none=set_grad_none,
        )
        if not all("lr" in group for group in self.param_groups):
            raise ApexError("FusedSGD needs lr, as an argument or in each group.")

    def _update(self) -> None:
        for group in self.param_groups:
            lr, decay = float(group["lr"]), group["weight_decay"]
            penalty = 0 if group["wd_after_momentum"] else decay
            rule = _core.UpdateRule(
                _core.UpdateMethod.SGD,
                lr=lr,
                weight_decay=penalty,
                momentum=group["momentum"],
                dampening=group["dampening"],
                nesterov=bool(group["nesterov"]),
            )
            with self._operands(
                group, ["momentum_buffer"] if group["momentum"] else []
            ) as operands:
                if operands and penalty != decay:
                    torch._foreach_mul_(columns(operands)[0], 1 - lr * decay)
                for each in operands:
                    if each.suits_kernel:
                        earlier = int(not each.is_first)
                        _core.update_in_place(rule, steps=earlier, scale=1, **each.addresses())
                if others := [each for each in operands if not each.suits_kernel]:
                    _with_torch(group, others, penalty)


def _with_torch(group: Group, operands: Sequence[Operands], penalty: float) -> None:
    weights, slopes, *moments = columns(operands)
    if penalty:
        slopes = list(torch._foreach_add(slopes, weights, alpha=penalty))
    if momentum := group["momentum"]:
        (buffers,) = moments
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, slopes, alpha=1 - group["dampening"])
        for each, buffer, slope in zip(operands, buffers, slopes, strict=True):
            if each.is_first:
                buffer.copy_(slope)
        ahead = group["nesterov"]
        slopes = list(torch._foreach_add(slopes, buffers, alpha=momentum)) if ahead else buffers
    torch._foreach_add_(weights, slopes, alpha=-float(group["lr"]))
