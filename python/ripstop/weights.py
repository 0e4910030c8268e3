"""A model's weights, for use outside Ripstop."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ripstop.tensors import memory_of, packed


def tensors_of(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}


def digest(model: nn.Module) -> str:
    """SHA-256, in hexadecimal, of the names, types, shapes and bits of the model's state_dict."""
    total = hashlib.sha256()
    for name, tensor in sorted(tensors_of(model.state_dict()).items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        plain = packed(name, tensor)
        total.update(memory_of(plain))
    return total.hexdigest()
