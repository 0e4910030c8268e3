"""What one stage sends to another: tensors, and plain values that describe them."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ripstop.errors import UsageError
from ripstop.tensors import Outgoing, RawSnapshot, borrow

_SCALARS = bool | int | float | str | None


@dataclass
class Message:
    head: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def raw(self) -> RawSnapshot:
        """Its addresses hold as long as the message does."""
        self._outgoing = Outgoing(self.tensors)
        return self._outgoing.raw, [("head", json.dumps(self.head))]

    @classmethod
    def view(cls, raw: RawSnapshot) -> "Message":
        """Its tensors are the core's memory."""
        return cls(json.loads(raw[1][0][1]), borrow(raw[0])) if raw[1] else cls()

    def copy(self) -> "Message":
        return Message(self.head, {name: tensor.clone() for name, tensor in self.tensors.items()})

    def put(self, tensor: Tensor) -> list[Any]:
        """Adds a tensor with its strides, on which a kernel's rounding may depend."""
        if tensor.is_nested or tensor.layout != torch.strided:
            raise UsageError(
                "a nested or sparse tensor cannot cross a cut. Choose another with split_at, or "
                "give nn.TransformerEncoder enable_nested_tensor=False."
            )
        name, tensor = str(len(self.tensors)), tensor.detach()
        self.tensors[name] = tensor if tensor.is_contiguous() else _span_of(tensor)
        return [name, list(tensor.shape), list(tensor.stride())]

    def get(self, entry: list[Any], device: torch.device) -> Tensor:
        """A copy of what `put` has added, which is no view."""
        name, shape, strides = entry
        content = self.tensors[name].to(device, copy=True)
        return content.new_empty(0).set_(content.untyped_storage(), 0, shape, strides)

    def sketch(self, value: Any) -> Any:
        """Describes a block's result, of whose floating-point tensors only the shapes matter."""
        if isinstance(value, Tensor):
            if value.is_nested or not (value.is_floating_point() or value.is_complex()):
                return {"tensor": self.put(value)}
            return {"zeros": [list(value.shape), str(value.dtype).removeprefix("torch.")]}
        if type(value) is dict:
            return {"dict": [[key, self.sketch(item)] for key, item in value.items()]}
        if type(value) in (tuple, list):
            return {type(value).__name__: list(map(self.sketch, value))}
        if not isinstance(value, _SCALARS):
            raise UsageError(f"it returns a {type(value).__name__}")
        return value

    def stand_in(self, sketch: Any, device: torch.device) -> Any:
        match sketch:
            case {"tensor": entry}:
                return self.get(entry, device)
            case {"zeros": [shape, dtype]}:
                return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
            case {"dict": items}:
                return {key: self.stand_in(item, device) for key, item in items}
            case {"tuple": items}:
                return tuple(self.stand_in(item, device) for item in items)
            case {"list": items}:
                return [self.stand_in(item, device) for item in items]
        return sketch


def _span_of(tensor: Tensor) -> Tensor:
    """Its memory from the first element to the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1], [1])
