"""LAMB: Adam, with each parameter's step scaled to its norm."""

from collections.abc import Sequence
from typing import Any

import torch

from ripstop import _core
from ripstop.compat.apex.optimizers.base import FusedOptimizer, Group, Operands, columns
from ripstop.compat.apex.optimizers.fused_adam import MOMENTS, directions


class FusedLAMB(FusedOptimizer):
    """Clips by the norm of all gradients. Groups without decay are not scaled, unless NVLAMB."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            adam_w_mode=adam_w_mode,
            grad_averaging=grad_averaging,
            set_grad_none=set_grad_none,
            max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb,
        )

    def _update(self) -> None:
        scale = self._clipping()
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            layerwise = bool(group["use_nvlamb"] or group["weight_decay"])
            rule = _core.LambRule(
                lr=float(group["lr"]),
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                decoupled=bool(group["adam_w_mode"]),
                averaged=bool(group["grad_averaging"]),
                bias_correction=bool(group["bias_correction"]),
                layerwise=layerwise,
            )
            with self._operands(group, MOMENTS) as operands:
                for each in operands:
                    if each.suits_kernel:
                        _core.lamb_in_place(rule, step=step, scale=scale, **each.addresses())
                if others := [each for each in operands if not each.suits_kernel]:
                    _with_torch(group, others, scale, layerwise=layerwise)

    def _clipping(self) -> float:
        limit = self.defaults["max_grad_norm"]
        gradients = [p.grad for group in self.param_groups for p in self._with_gradients(group)]
        if not (limit and limit > 0):
            return 1.0
        widened = [g.float() if g.dtype.itemsize == 2 else g for g in gradients if g is not None]
        norm = float(torch.nn.utils.get_total_norm(widened))
        return limit / norm if norm > limit else 1.0


def _with_torch(
    group: Group, operands: Sequence[Operands], scale: float, *, layerwise: bool
) -> None:
    gain = 1 - group["betas"][0] if group["grad_averaging"] else 1
    weights, steps = columns(operands)[0], list(directions(group, operands, scale=scale, gain=gain))
    if layerwise:
        norms = zip(torch._foreach_norm(weights), torch._foreach_norm(steps), strict=True)
        for step, (of_weight, of_step) in zip(steps, norms, strict=True):
            step.mul_(torch.where((of_weight > 0) & (of_step > 0), of_weight / of_step, 1))
    torch._foreach_add_(weights, steps, alpha=-float(group["lr"]))
