"""O2's master weights and loss scale, for a model that the script has made fp16 itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ripstop.compat.apex.amp import scaling
from ripstop.compat.apex.amp.scaler import LossScaler, checked_scale
from ripstop.compat.apex.amp.scaling import Scaling


class FP16_Optimizer:
    """Has the wrapped optimizer's `step`, `param_groups` and the rest."""

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.overflow = False
        if dynamic_loss_scale:
            self.loss_scaler = _dynamic_scaler(**(dynamic_loss_args or {}))
        else:
            scale = checked_scale("static_loss_scale", static_loss_scale)
            self.loss_scaler = LossScaler(scale, dynamic=False)
        self._scaling = Scaling(init_optimizer, master_weights=True)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler._loss_scale = checked_scale("loss_scale", scale)

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self.optimizer.zero_grad(set_grads_to_None)

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        scaling.scale([self._scaling], self.loss_scaler)
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        if self._scaling.scaler:
            scaling.unscale([self._scaling], self.loss_scaler)
            self.overflow = self._scaling.overflowed
            if self.overflow and self.verbose:
                print(f"Gradient overflow. The step is skipped; the scale is {self.loss_scale}.")

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Returns the norm, or -1 after an overflow."""
        if self.overflow:
            return -1
        return torch.nn.utils.clip_grad_norm_(self._scaling.parameters(), max_norm, norm_type)

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "optimizer_state_dict": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loss_scaler.load_state_dict(state_dict["loss_scaler"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])


def _dynamic_scaler(
    init_scale: float = 2.0**32, scale_factor: float = 2.0, scale_window: int = 1000
) -> LossScaler:
    return LossScaler(init_scale, dynamic=True, least=1, factor=scale_factor, window=scale_window)
