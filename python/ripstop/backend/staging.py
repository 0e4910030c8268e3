"""Stand-ins for tensors that a transport cannot take as they are."""

import torch
from torch import Tensor

from ripstop.errors import UsageError


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory is just its values, row by row."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def require_dense_cpu(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and not (tensor.is_cpu and tensor.layout == torch.strided):
            raise UsageError(
                f"this call of the back end 'ripstop' takes dense tensors on the CPU, but got a "
                f"{tensor.layout} tensor on {tensor.device}. Convert it, or use another back end."
            )


def reducible(dtype: torch.dtype) -> torch.dtype:
    """The type in which the core reduces tensors of `dtype`."""
    if dtype.is_complex:
        return dtype.to_real()
    return torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


class Staging:
    """Copies the tensors of one operation where it must, and the results back in `unpack`."""

    def __init__(self, *, reducing: bool = False) -> None:
        self._reducing = reducing
        self._copies: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        return self._as_real(self._plain(tensor))

    def write(self, tensor: Tensor) -> Tensor:
        """Like `read`, for a tensor that the operation changes."""
        plain = self._plain(tensor)
        if plain is not tensor:
            self._copies.append((tensor, plain))
        return self._as_real(plain)

    def unpack(self) -> None:
        for tensor, plain in self._copies:
            with torch.inference_mode():  # Allows a write to any tensor, from any thread.
                tensor.copy_(plain)

    def _plain(self, tensor: Tensor) -> Tensor:
        if self._reducing and tensor.itemsize == 1 and tensor.is_floating_point():
            tensor = tensor.detach().to(reducible(tensor.dtype))
        if is_plain(tensor):
            return tensor
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def _as_real(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor) if self._reducing and tensor.is_complex() else tensor
