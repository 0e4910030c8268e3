"""Apex's names and defaults for torch's layers, which have fused kernels of their own by now."""

from torch import nn

from ripstop.compat.notices import no_effect

_Shape = int | list[int]


class FusedLayerNorm(nn.LayerNorm):
    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        if memory_efficient:
            no_effect("memory_efficient")


class FusedRMSNorm(nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        if memory_efficient:
            no_effect("memory_efficient")
