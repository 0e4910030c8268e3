"""Adam and AdamW."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ripstop import _core
from ripstop.compat.apex.optimizers.base import FusedOptimizer, Group, Operands, columns

MOMENTS = ("exp_avg", "exp_avg_sq")
_UNBIASED_STEP = 2**62  # By which any beta's power is 0.


class FusedAdam(FusedOptimizer):
    """As in Apex, steps are counted for each group, and not for each parameter."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            adam_w_mode=adam_w_mode,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            set_grad_none=set_grad_none,
        )

    def _update(self) -> None:
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            rule = _core.UpdateRule(
                _core.UpdateMethod.ADAMW if group["adam_w_mode"] else _core.UpdateMethod.ADAM,
                lr=float(group["lr"]),
                weight_decay=group["weight_decay"],
                momentum=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
            )
            earlier = (group["step"] if group["bias_correction"] else _UNBIASED_STEP) - 1
            with self._operands(group, MOMENTS) as operands:
                for each in operands:
                    if each.suits_kernel:
                        _core.update_in_place(rule, steps=earlier, scale=1, **each.addresses())
                if others := [each for each in operands if not each.suits_kernel]:
                    steps = directions(group, others, scale=1, gain=1 - group["betas"][0])
                    torch._foreach_add_(columns(others)[0], [*steps], alpha=-float(group["lr"]))


def directions(
    group: Group, operands: Sequence[Operands], *, scale: float, gain: float
) -> Sequence[Tensor]:
    """Advances the moments. `gain` is the gradient's share of the first."""
    weights, gradients, firsts, seconds = columns(operands)
    (beta1, beta2), decay = group["betas"], group["weight_decay"]
    slopes = gradients if scale == 1 else list(torch._foreach_mul(gradients, scale))
    if decay and not group["adam_w_mode"]:
        slopes = list(torch._foreach_add(slopes, weights, alpha=decay))
    torch._foreach_mul_(firsts, beta1)
    torch._foreach_add_(firsts, slopes, alpha=gain)
    torch._foreach_mul_(seconds, beta2)
    torch._foreach_addcmul_(seconds, slopes, slopes, 1 - beta2)

    step = group["step"] if group["bias_correction"] else _UNBIASED_STEP
    roots = torch._foreach_div(seconds, 1 - beta2**step)
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, group["eps"])
    result = torch._foreach_div(firsts, roots)
    torch._foreach_div_(result, 1 - beta1**step)
    if decay and group["adam_w_mode"]:
        torch._foreach_add_(result, weights, alpha=decay)
    return result
