"""Makes a model cast its weights, its inputs, its operations and its outputs."""

import functools
import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ripstop.compat.apex.amp.casts import cast_floats, casts_disabled, map_floats


@dataclass(frozen=True)
class Casts:
    inputs: torch.dtype | None
    autocast: bool | None  # None leaves it as the caller has it.
    outputs: torch.dtype | None  # By default, 16-bit outputs become fp32 for the loss.


def cast_weights(model: nn.Module, dtype: torch.dtype, *, keep_batchnorm_fp32: bool) -> None:
    """The parameters stay the same objects, so optimizers and hooks still hold them."""
    for module in model.modules():
        kept = keep_batchnorm_fp32 and isinstance(module, _BatchNorm)
        target = torch.float32 if kept else dtype
        # Older models override `_apply` without `recurse`.
        base: Any = nn.RNNBase if isinstance(module, nn.RNNBase) else nn.Module
        base._apply(module, functools.partial(cast_floats, dtype=target), recurse=False)


def device_type(model: nn.Module) -> str:
    # A replica of nn.DataParallel has its parameters as plain attributes.
    replicated = (
        tensor for m in model.modules() for tensor in vars(m).get("_former_parameters", {}).values()
    )
    first = next(chain(model.parameters(), model.buffers(), replicated), None)
    return "cpu" if first is None else str(first.device.type)


def cast_calls(model: nn.Module, casts: Casts) -> None:
    """Gives the model a subclass of its class.

    Hooks would miss a call of `model.forward`. A wrapper in the instance would make copies of the
    model, such as an average of weights or the replicas of nn.DataParallel, run the original.
    """
    model.__class__ = _casting_class(vars(type(model)).get("_amp_base", type(model)), casts)


def spare_cpu_lstms(model: nn.Module) -> None:
    """Autocast hands them to oneDNN as fp16, which fails on processors that lack that type."""
    for module in model.modules():
        if isinstance(module, nn.LSTM) and device_type(module) == "cpu":
            cast_calls(module, Casts(torch.float32, autocast=False, outputs=None))


@functools.cache
def _casting_class(base: type[nn.Module], casts: Casts) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if casts.inputs is not None:
            args, kwargs = cast_floats((args, kwargs), casts.inputs)
        with ExitStack() as stack:
            if casts.autocast is not None and not casts_disabled.get():
                stack.enter_context(
                    torch.autocast(device_type(self), torch.float16, casts.autocast)
                )
            outputs = super(subclass, self).forward(*args, **kwargs)
        if casts.outputs is not None:
            return cast_floats(outputs, casts.outputs)
        return map_floats(_widen, outputs, None if casts.inputs is None else torch.float32)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_model, (base, casts), self.__getstate__()

    functools.update_wrapper(forward, inspect.getattr_static(base, "forward"))
    members = {"forward": forward, "__reduce_ex__": reduce, "_amp_base": base}
    subclass: Any = type(base.__name__, (base,), {**members, "__module__": base.__module__})
    return subclass  # type: ignore[no-any-return]


def _new_model(base: type, casts: Casts) -> nn.Module:
    """Pickles of whole models name this function."""
    return object.__new__(_casting_class(base, casts))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize == 2 else tensor
