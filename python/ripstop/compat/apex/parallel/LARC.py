"""Layer-wise adaptive rate control, after You, Gitman and Ginsburg (2017)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class LARC:
    """Scales each gradient by the ratio of its weight's norm to its own, and then steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        self.optim = optimizer
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim":  # While it is being unpickled.
            raise AttributeError(name)
        return getattr(self.optim, name)

    def step(self) -> None:
        groups = self.optim.param_groups
        decays = [group.get("weight_decay", 0) for group in groups]
        for group, decay in zip(groups, decays, strict=True):
            group["weight_decay"] = 0  # It is in the gradients now.
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._adapt(parameter, parameter.grad, group["lr"], decay)
        try:
            self.optim.step()
        finally:
            for group, decay in zip(groups, decays, strict=True):
                group["weight_decay"] = decay

    @torch.no_grad()
    def _adapt(self, weight: Tensor, gradient: Tensor, lr: float, decay: float) -> None:
        weight_norm, gradient_norm = weight.norm(), gradient.norm()
        if weight_norm == 0 or gradient_norm == 0:
            return
        rate = (
            self.trust_coefficient * weight_norm / (gradient_norm + decay * weight_norm + self.eps)
        )
        gradient.add_(weight, alpha=decay).mul_((rate / lr).clamp(max=1) if self.clip else rate)
