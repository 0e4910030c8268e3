"""The interface of NVIDIA's Apex, translated onto torch's autocast and Ripstop's kernels."""

from ripstop.compat.apex import (
    amp,
    fp16_utils,
    multi_tensor_apply,
    normalization,
    optimizers,
    parallel,
)

__all__ = ["amp", "fp16_utils", "multi_tensor_apply", "normalization", "optimizers", "parallel"]
