"""What FedProx and SCAFFOLD add to a node's gradients."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ripstop.federated import files
from ripstop.tensors import mapped


class Corrections:
    def __init__(
        self,
        model: nn.Module,
        start: Mapping[str, Tensor],
        paths: Mapping[str, Path],
        proximal: float,
        controlled: bool,
    ) -> None:
        self.warnings: list[str] = []
        self._parameters = files.parameters_of(model)
        self._proximal, self._controlled = proximal, controlled
        named = self._parameters.items()
        self._anchors = {p: start[name].to(p.device) for name, p in named if proximal}
        common, own = (mapped(paths[p]) if p in paths else {} for p in ("control", "own_control"))
        self._shifts = {
            p: (common[name] - own.get(name, 0)).to(p)
            for name, p in named
            if name in common and common[name].shape == p.shape
        }
        self._velocities: dict[int, float] = {}  # By group, of a constant gradient of 1.
        self._reach: dict[Tensor, float] = {}

    @torch.no_grad()
    def apply(self, optimizer: Optimizer) -> None:
        for parameter, anchor in self._anchors.items():
            if parameter.grad is not None or not torch.equal(parameter, anchor):
                _add(parameter, (parameter - anchor).mul_(self._proximal))
        for parameter, shift in self._shifts.items():
            if parameter.grad is not None or (parameter.requires_grad and shift.any()):
                _add(parameter, shift)
        if self._controlled:
            self._follow(optimizer)

    def _follow(self, optimizer: Optimizer) -> None:
        """Momentum carries a gradient further than the learning rate alone."""
        if not isinstance(optimizer, SGD):
            self.warnings = ["SCAFFOLD is made for SGD, and the plan has another optimizer"]
        for number, group in enumerate(optimizer.param_groups):
            momentum, velocity = group.get("momentum", 0), 1.0
            if momentum and number in self._velocities:
                velocity = momentum * self._velocities[number] + 1 - group.get("dampening", 0)
            self._velocities[number] = velocity
            stride = float(group["lr"]) * (
                1 + momentum * velocity if group.get("nesterov") else velocity
            )
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._reach[parameter] = self._reach.get(parameter, 0) + stride

    def reach(self) -> dict[str, float]:
        """By parameter, how far a constant gradient of 1 would have moved it."""
        return {name: self._reach[p] for name, p in self._parameters.items() if p in self._reach}


def _add(parameter: Tensor, term: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = term.clone()
    else:
        parameter.grad = parameter.grad.to_dense().add_(term)
