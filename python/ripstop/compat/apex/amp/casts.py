"""Casts of nested values, and O1's control over single functions."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from ripstop.compat.apex.amp.state import _amp_state
from ripstop.compat.apex.errors import ApexError

_P = ParamSpec("_P")
_T = TypeVar("_T")

casts_disabled = ContextVar("casts_disabled", default=False)


def map_floats(
    function: Callable[[Tensor], Tensor], value: Any, dtype: torch.dtype | None = None
) -> Any:
    """A container is copied only if something in it changes, since a model may write to it.

    With `dtype`, a script's own class of batch is cast by its method `to`.
    """
    if isinstance(value, Tensor):
        return function(value) if value.is_floating_point() else value
    items = _items(value)
    is_batch = not items and not isinstance(value, nn.Module | Mapping | type)
    if dtype is not None and is_batch and callable(getattr(value, "to", None)):
        return value.to(dtype)
    mapped = {key: map_floats(function, item, dtype) for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", type(value))
        return make(mapped.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return mapped
    value = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)
    return value


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_floats(lambda tensor: tensor.to(dtype), value, dtype)


@contextmanager
def disable_casts() -> Iterator[None]:
    """Operations in this block run in their arguments' types, inside a model or around it."""
    with ExitStack() as stack:
        stack.callback(casts_disabled.reset, casts_disabled.set(True))
        for device_type in _amp_state.casting_devices:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def half_function(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """At O1, the function gets its floating-point tensors as fp16."""
    return _casting(function, lambda dtypes: torch.float16)


def float_function(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """At O1, the function gets its floating-point tensors as fp32."""
    return _casting(function, lambda dtypes: torch.float32)


def promote_function(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """At O1, the function gets its floating-point tensors in the widest of their types."""
    return _casting(function, lambda dtypes: functools.reduce(torch.promote_types, dtypes))


def register_half_function(module: object, name: str) -> None:
    _register(half_function, module, name)


def register_float_function(module: object, name: str) -> None:
    _register(float_function, module, name)


def register_promote_function(module: object, name: str) -> None:
    _register(promote_function, module, name)


def _register(decorator: Callable[[Any], Any], module: object, name: str) -> None:
    if not callable(getattr(module, name, None)):
        raise ApexError(f"cannot register {name!r}: {module!r} has no such function.")
    setattr(module, name, decorator(getattr(module, name)))


def _casting(
    function: Callable[_P, _T], choose: Callable[[set[torch.dtype]], torch.dtype]
) -> Callable[_P, _T]:
    @functools.wraps(function)
    def with_casts(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        devices = _amp_state.casting_devices
        if not devices or casts_disabled.get():
            return function(*args, **kwargs)
        dtypes: set[torch.dtype] = set()

        def note(tensor: Tensor) -> Tensor:
            if tensor.device.type in devices:
                dtypes.add(tensor.dtype)
            return tensor

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(choose(dtypes)) if tensor.device.type in devices else tensor

        args, kwargs = map_floats(cast, map_floats(note, (args, kwargs)))
        if not dtypes or choose(dtypes) == torch.float16:
            return function(*args, **kwargs)
        with disable_casts():  # Or autocast would narrow the arguments again.
            return function(*args, **kwargs)

    return with_casts
