"""`apex.optimizers`: Ripstop's kernels for fp32 on CPUs, else torch's multi-tensor operations."""

from ripstop.compat.apex.optimizers.fused_adam import FusedAdam
from ripstop.compat.apex.optimizers.fused_lamb import FusedLAMB
from ripstop.compat.apex.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]
