"""`apex.normalization`."""

from ripstop.compat.apex.normalization.fused_layer_norm import FusedLayerNorm, FusedRMSNorm

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]
