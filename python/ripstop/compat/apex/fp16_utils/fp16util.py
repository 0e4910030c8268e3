"""Conversions of models, and master weights that the script keeps itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ripstop.compat.apex.amp.casts import cast_floats
from ripstop.compat.apex.amp.models import cast_weights


class tofp16(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*cast_floats(inputs, torch.float16))


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Batch normalisation stays fp32."""
    cast_weights(network, dtype, keep_batchnorm_fp32=True)
    return network


def network_to_half(network: nn.Module) -> nn.Module:
    """The network becomes item 1 of a sequence, so its keys in a checkpoint begin with "1."."""
    return nn.Sequential(tofp16(), convert_network(network, torch.float16))


def BN_convert_float(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            layer.float()
    return module


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """The trained parameters and their fp32 masters, or with `flat_master` one for them all."""
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    copies = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    if flat_master:
        copies = [torch.cat([copy.reshape(-1) for copy in copies])]
    return weights, [nn.Parameter(copy) for copy in copies]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in model_params]
        master_params[0].grad = torch.cat([g.detach().float().reshape(-1) for g in gradients])
        return
    for weight, master in zip(model_params, master_params, strict=True):
        master.grad = None if weight.grad is None else weight.grad.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        master_params = master_params[0].split([weight.numel() for weight in model_params])
    for weight, master in zip(model_params, master_params, strict=True):
        weight.copy_(master.view_as(weight))
