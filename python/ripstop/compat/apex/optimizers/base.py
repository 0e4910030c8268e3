"""What the optimizers share: they compute, and keep their state, in fp32 or wider."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ripstop.compat.apex.errors import ApexError
from ripstop.tensors import is_dense

Group = dict[str, Any]


@dataclass(frozen=True)
class Operands:
    """The tensors of one parameter's update, all of one type and one layout in memory."""

    weight: Tensor
    gradient: Tensor
    moments: list[Tensor]
    is_first: bool

    @property
    def suits_kernel(self) -> bool:
        return self.weight.is_cpu and self.weight.dtype == torch.float32

    def addresses(self) -> dict[str, int]:
        first, second, *_ = [*(moment.data_ptr() for moment in self.moments), 0, 0]
        return {
            "weights": self.weight.data_ptr(),
            "gradient": self.gradient.data_ptr(),
            "first": first,
            "second": second,
            "count": self.weight.numel(),
        }


class FusedOptimizer(Optimizer):
    def __init__(self, params: Any, **defaults: Any) -> None:
        for name in ("lr", "eps", "momentum", "weight_decay"):
            if not defaults.get(name, 0) >= 0:
                raise ApexError(f"{name} must be at least 0, but is {defaults[name]}.")
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())):
            raise ApexError(f"betas must be at least 0 and below 1, but are {defaults['betas']}.")
        if defaults.pop("amsgrad", False):
            raise ApexError(f"{type(self).__name__} has no AMSGrad. Use torch.optim.AdamW.")
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state is put in here, since torch would round it to the type of 16-bit weights."""
        super().load_state_dict({**state_dict, "state": {}})
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(self.defaults | group)  # Other optimizers' checkpoints lack some options.
            for parameter, number in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(number, {}).items():
                    if name == "step":  # torch's optimizers count for each parameter.
                        group.setdefault(name, int(value))
                    elif value is not None:
                        self.state[parameter][name] = value.to(parameter.device, copy=True)

    def _update(self) -> None:
        raise NotImplementedError

    def _with_gradients(self, group: Group) -> list[Tensor]:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if any(p.grad.is_sparse or p.is_complex() for p in parameters):
            raise ApexError(
                f"{type(self).__name__} takes neither sparse nor complex gradients. "
                "Use one of torch's optimizers for those parameters."
            )
        return parameters

    @contextmanager
    def _operands(self, group: Group, moments: Sequence[str]) -> Iterator[list[Operands]]:
        parameters = self._with_gradients(group)
        operands = [self._operands_of(parameter, moments) for parameter in parameters]
        yield operands
        for parameter, each in zip(parameters, operands, strict=True):
            if each.weight is not parameter:
                parameter.copy_(each.weight)
        torch.autograd.graph.increment_version(parameters)

    def _operands_of(self, parameter: Tensor, moments: Sequence[str]) -> Operands:
        weight = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
        weight = weight if is_dense(weight) else weight.contiguous()
        state = self.state[parameter] if moments else {}
        is_first = not all(name in state for name in moments)
        for name in moments:
            state[name] = torch.zeros_like(weight) if is_first else _like(weight, state[name], name)
        assert parameter.grad is not None
        gradient = _like(weight, parameter.grad, "gradient")
        return Operands(weight, gradient, [state[name] for name in moments], is_first)


def columns(operands: Sequence[Operands]) -> list[list[Tensor]]:
    """The weights, the gradients, and each of the moments."""
    rows = ([each.weight, each.gradient, *each.moments] for each in operands)
    return [list(column) for column in zip(*rows, strict=True)]


def _like(weight: Tensor, tensor: Tensor, name: str) -> Tensor:
    if tensor.shape != weight.shape:
        raise ApexError(
            f"a parameter of the shape {tuple(weight.shape)} has {name} of the shape "
            f"{tuple(tensor.shape)}. Was the optimizer's state saved with another model?"
        )
    alike = [(t.dtype, t.device, t.stride()) for t in (weight, tensor)]
    return tensor if alike[0] == alike[1] else torch.empty_like(weight).copy_(tensor)
