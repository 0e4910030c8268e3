"""A model's weights, for use outside Ripstop."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ripstop.tensors import memory_of, packed


def plain_name(name: str) -> str:
    """The name as it would be without torch.compile's wrappers."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def tensors_of(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    return {plain_name(n): value for n, value in state_dict.items() if isinstance(value, Tensor)}


def digest(model: nn.Module | Sequence[nn.Module]) -> str:
    """SHA-256, in hexadecimal, of the names, types, shapes and bits of the model's state_dict."""
    total = hashlib.sha256()
    whole = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    for name, tensor in sorted(tensors_of(whole.state_dict()).items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        plain = packed(name, tensor)
        total.update(memory_of(plain))
    return total.hexdigest()
