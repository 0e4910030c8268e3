"""Python values as JSON that keeps their types, with tensors set aside by name.

Plain JSON would turn integer keys into strings and tuples into lists, and pickle would run code
from a checkpoint. Here every JSON object is one tag and its content.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ripstop import devices
from ripstop.errors import RipstopError, UsageError
from ripstop.tensors import DTYPE_NAMES, Outgoing, borrow, is_dense, memory_at

_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_COLLECTIONS = {"tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_ITEM_BYTES = {name: dtype.itemsize for dtype, name in DTYPE_NAMES.items()}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS).items()}


def is_code(value: object) -> bool:
    """Functions in a state_dict come from the script, which every worker has."""
    return callable(value) and not isinstance(value, torch.nn.Module)


def encode(value: Any, name: str, tensors: dict[str, Tensor], *, skip_code: bool = False) -> str:
    """Returns `value` as JSON, and adds its tensors to `tensors` under names that begin `name`."""
    return json.dumps(_Encoder(tensors, skip_code).encode(value, name), separators=(",", ":"))


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (torch.cuda.OutOfMemoryError, RipstopError):
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(f"a stored or received value is damaged: {error!r:.200}") from None


@_refusing_damage()
def decode(text: str, tensors: Mapping[str, Tensor], *, copy: bool = True) -> Any:
    """The inverse of `encode`. Without `copy`, tensors stay where they are if they can."""
    return json.loads(text, object_hook=lambda tag: _decode(*tag.popitem(), tensors, copy))


def encode_inline(value: Any, name: str) -> str:
    """As `encode`, for a small value whose tensors go into the text too."""
    tensors: dict[str, Tensor] = {}
    tree = _Encoder(tensors, skip_code=False).encode(value, name)
    outgoing = Outgoing(tensors)
    stored = [
        [key, dtype, shape, base64.b64encode(memory_at(address, tensors[key].nbytes)).decode()]
        for key, dtype, shape, address in outgoing.raw
    ]
    return f"{json.dumps(stored)}\n{json.dumps(tree, separators=(',', ':'))}"


@_refusing_damage()
def decode_inline(text: str) -> Any:
    head, _, tree = text.partition("\n")
    stored = json.loads(head)
    arrays = [np.frombuffer(base64.b64decode(item[3]), np.uint8).copy() for item in stored]
    for (name, dtype, shape, _), array in zip(stored, arrays, strict=True):
        # A view of another size would show memory beyond the array.
        if min(shape, default=0) < 0 or math.prod(shape) * _ITEM_BYTES[dtype] != array.nbytes:
            raise ValueError(f"the bytes of {name} do not fit its shape")
    raw = [(i[0], i[1], i[2], array.ctypes.data) for i, array in zip(stored, arrays, strict=True)]
    return decode(tree, borrow(raw))


def refill(old: Any, new: Any, seen: set[int] | None = None) -> Any:
    """Returns `new`, but in `old`'s containers where they match, since a script may hold those."""
    seen = set() if seen is None else seen
    if type(old) is not type(new) or id(old) in seen:
        return new
    seen.add(id(old))
    if isinstance(old, dict):
        items = {key: refill(old.get(key), item, seen) for key, item in new.items()}
        old.clear()
        for key, item in items.items():
            old[key] = item
    elif isinstance(old, list):
        old[:] = [
            refill(old[i], item, seen) if i < len(old) else item for i, item in enumerate(new)
        ]
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    elif isinstance(old, deque) and old.maxlen == new.maxlen:
        old.clear()
        old.extend(new)
    else:
        return new
    return old


class _Encoder:
    def __init__(self, tensors: dict[str, Tensor], skip_code: bool) -> None:
        self._tensors = tensors
        self._skip_code = skip_code

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, Tensor):
            tensor = self._tensor(value, path)
            return tensor if value.is_cpu else {"on_device": tensor}
        if kind is list:
            return self._items(value, path)
        if kind in _MAPPINGS.values():
            return {_TAGS[kind]: self._pairs(value, path)}
        if kind in _COLLECTIONS.values():
            ordered = value if isinstance(value, tuple) else sorted(value, key=repr)
            return {_TAGS[kind]: self._items(ordered, path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"default_dict": [value.default_factory.__name__, self._pairs(value, path)]}
        if kind is deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if kind is complex:
            return {"complex": repr(value)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return {tag: self._tensor(torch.from_numpy(np.array(value)), path)}
        raise UsageError(
            f"cannot carry {path}, which is a {kind.__qualname__}. Use tensors, arrays, numbers, "
            "strings and Python's containers of them."
        )

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.encode(item, f"{path}.{index}") for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Any]:
        return [
            [self.encode(key, path), self.encode(item, f"{path}.{key}")]
            for key, item in mapping.items()
            if not (self._skip_code and is_code(item))
        ]

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        tensor = tensor.detach()
        if tensor.is_sparse:
            # Left uncoalesced, because the order of its entries decides later roundings.
            parts = self._items([tensor._indices().cpu(), tensor._values().cpu()], path)
            return {"sparse": [*parts, list(tensor.shape), tensor.is_coalesced()]}
        while path in self._tensors:
            path += "'"
        self._tensors[path] = tensor
        strides = tensor.stride() if is_dense(tensor) else None
        return {"tensor": [path, strides, tensor.dtype == torch.complex128]}


def _decode(tag: str, content: Any, tensors: Mapping[str, Tensor], copy: bool) -> Any:
    match tag:
        case "tensor":
            name, strides, is_complex = content
            stored = torch.view_as_complex(tensors[name].clone()) if is_complex else tensors[name]
            if not copy and tuple(strides or ()) == stored.stride():
                return stored
            if strides is None:
                return stored.clone()
            last = sum((n - 1) * step for n, step in zip(stored.shape, strides, strict=True))
            if 0 < stored.numel() <= last:
                raise ValueError(f"the strides of {name} leave gaps")
            return stored.new_empty_strided(stored.shape, strides).copy_(stored)
        case "sparse":
            indices, entries, shape, coalesced = content
            return torch.sparse_coo_tensor(
                indices, entries, shape, is_coalesced=coalesced, check_invariants=True
            )
        case "on_device":
            return content.to(devices.current()) if copy else content
        case "array":
            return content.numpy()
        case "scalar":
            return content.numpy()[()]
        case "float":
            return float(content)
        case "complex":
            return complex(content)
        case "bytes":
            return base64.b64decode(content)
        case "dtype":
            if not isinstance(dtype := vars(torch)[content], torch.dtype):
                raise ValueError(f"{content} is no dtype")
            return dtype
        case "deque":
            return deque(*content)
        case "default_dict":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case _ if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(content))
        case _:
            return _COLLECTIONS[tag](content)
