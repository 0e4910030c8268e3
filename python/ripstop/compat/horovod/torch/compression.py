"""What happens to a tensor before it travels, and after."""

from typing import Any

import torch
from torch import Tensor

from ripstop.errors import UsageError


class Compressor:
    """Scripts may bring their own subclass."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns what travels, and a context for `decompress`."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class NoneCompressor(Compressor):
    """Leaves tensors as they are."""


class FP16Compressor(Compressor):
    """Floating-point tensors travel as float16."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor


def _check_compressor(given: object) -> None:
    if not (hasattr(given, "compress") and hasattr(given, "decompress")):
        raise UsageError(f"compression must be such as hvd.Compression.fp16, but is {given!r}.")
