"""`apex.fp16_utils`: mixed precision by hand, from before `amp`."""

from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from ripstop.compat.apex.fp16_utils.fp16_optimizer import FP16_Optimizer
from ripstop.compat.apex.fp16_utils.fp16util import (
    BN_convert_float,
    FP16Model,
    convert_network,
    master_params_to_model_params,
    model_grads_to_master_grads,
    network_to_half,
    prep_param_lists,
    to_python_float,
    tofp16,
)

__all__ = [
    "BN_convert_float",
    "FP16Model",
    "FP16_Optimizer",
    "clip_grad_norm",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]
