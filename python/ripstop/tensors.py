"""Tensors as the core sees them: a name, a type, a shape and an address."""

import ctypes
import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ripstop import _core
from ripstop.errors import UsageError

RawTensor = tuple[str, str, list[int], int]
RawSnapshot = tuple[list[RawTensor], list[tuple[str, str]]]

DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def storable(tensor: Tensor) -> Tensor:
    """A view in a type that safetensors has, which complex128 is not."""
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.dtype == torch.complex128 else tensor


def packed(name: str, tensor: Tensor) -> Tensor:
    """The tensor as plain row-major memory of the host. It is copied only if it has to be."""
    if tensor.is_meta:
        raise UsageError(f"{name} is on the meta device, so it has no values. Load them first.")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = storable(tensor.resolve_conj().resolve_neg()).cpu().contiguous()
    if tensor.dtype not in DTYPE_NAMES:
        raise UsageError(f"{name} has the type {tensor.dtype}, which cannot be stored. Convert it.")
    return tensor


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def replace_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of nested dicts and lists, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict | list):
        value = copy(value)
        for key in value.keys() if isinstance(value, dict) else range(len(value)):
            value[key] = replace_tensors(value[key], change)
    return value


class Outgoing:
    """Named tensors for the core to read. Their addresses hold as long as this object lives."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._packed = {name: packed(name, tensor) for name, tensor in tensors.items()}
        self.raw: list[RawTensor] = [
            (name, DTYPE_NAMES[tensor.dtype], list(tensor.shape), tensor.data_ptr())
            for name, tensor in self._packed.items()
        ]


def borrow(raw: Iterable[RawTensor], lease: object = None) -> dict[str, Tensor]:
    """Views of the core's memory. Without its lease they must be copied at once, and only read."""
    return {name: view_at(at, _DTYPES[dtype], shape, lease) for name, dtype, shape, at in raw}


def mapped(file: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file. Changing them does not change the file."""
    return borrow(*_core.map_safetensors(file))


def view_at(address: int, dtype: torch.dtype, shape: list[int], lease: object = None) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory_at(address, size, lease), dtype=dtype).view(shape)


def memory_at(address: int, size: int, lease: object = None) -> memoryview:
    array = (ctypes.c_ubyte * size).from_address(address)
    vars(array)["lease"] = lease
    return memoryview(array).cast("B")


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a tensor without gaps or overlaps, for as long as the tensor lives."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def is_shared(tensor: Tensor) -> bool:
    """Whether another tensor has the same memory."""
    storage = tensor.untyped_storage()  # This is one user, and the tensor another.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is not from torch's allocator, but a mapped file, say."""
    return tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def is_aligned(tensor: Tensor) -> bool:
    """As torch would have allocated it. Some kernels round differently if not."""
    return tensor.data_ptr() % 64 == 0


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
