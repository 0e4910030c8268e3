"""fp32 copies of 16-bit weights, which an optimizer updates in their place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_KEY = "master_weights"


class Masters:
    """They are saved with the optimizer, so a resumed run keeps the bits that fp16 drops.

    A master counts only while it rounds to its weight. So a script may load, broadcast or clamp
    the model's weights, before or after it loads the optimizer.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.weight_of: dict[Tensor, Tensor] = {}
        self._optimizer = optimizer
        self._loading: dict[int, Tensor] = {}
        self.adopt()
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def adopt(self) -> None:
        """Replaces the optimizer's 16-bit weights, of which it may have gained some."""
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            for index, weight in enumerate(group["params"]):
                if weight.dtype in (torch.float16, torch.bfloat16):
                    master = group["params"][index] = nn.Parameter(weight.detach().float())
                    self.weight_of[master] = weight
                    if weight in state:
                        state[master] = state.pop(weight)

    @torch.no_grad()
    def follow_weights(self) -> None:
        """Compares values, since writes through `.data` and by collectives leave no other trace."""
        for master, weight in self.weight_of.items():
            torch.where(master.to(weight.dtype) == weight, master, weight, out=master)

    @torch.no_grad()
    def write_weights(self) -> None:
        if self.weight_of:
            torch._foreach_copy_(list(self.weight_of.values()), list(self.weight_of))

    def _numbered(self) -> Iterator[tuple[int, Tensor]]:
        groups = self._optimizer.param_groups
        parameters = enumerate(parameter for group in groups for parameter in group["params"])
        return ((number, master) for number, master in parameters if master in self.weight_of)

    def _save(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        state[_KEY] = {number: master.detach() for number, master in self._numbered()}

    def _before_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self.adopt()  # Or torch would round the state to the weights' type.
        self._loading = state.get(_KEY, {})

    @torch.no_grad()
    def _after_load(self, optimizer: Optimizer) -> None:
        for number, master in self._numbered():
            if number in self._loading:
                master.copy_(self._loading[number])
        self._loading = {}
