"""The calls that a script makes."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop.compat import widened
from ripstop.compat.apex.amp import levels, scaling
from ripstop.compat.apex.amp.casts import cast_floats
from ripstop.compat.apex.amp.models import (
    Casts,
    cast_calls,
    cast_weights,
    device_type,
    spare_cpu_lstms,
)
from ripstop.compat.apex.amp.scaler import LossScaler, checked_scale
from ripstop.compat.apex.amp.scaling import Scaling
from ripstop.compat.apex.amp.state import _amp_state
from ripstop.compat.apex.errors import ApexError
from ripstop.compat.apex.optimizers.base import FusedOptimizer
from ripstop.compat.apex.parallel import DistributedDataParallel
from ripstop.compat.apex.parallel.LARC import LARC
from ripstop.compat.notices import no_effect

_FIRST_SCALE = 2.0**16
_WRAPPERS = (DistributedDataParallel, nn.parallel.DistributedDataParallel, nn.DataParallel)


def initialize(
    models: nn.Module | list[nn.Module],
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Changes the models and the optimizers in place, and returns them as they were given."""
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _amp_state.initialized, _amp_state.loss_scalers = True, []
        _amp_state.casting_devices = set()
        return result
    level = levels.choose(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    scalers = _scalers(num_losses, level.loss_scale, min_loss_scale, max_loss_scale)
    model_list, optimizer_list = _listed(models), _optimizers(optimizers)
    for model in model_list:
        _check_model(model)
    if any(hasattr(optimizer, "_amp_scaling") for optimizer in optimizer_list):
        raise ApexError("this optimizer has been through amp.initialize. Pass each one once.")

    for model in model_list:
        _prepare_model(model, level, cast_model_outputs)
    for optimizer in optimizer_list:
        if not (level.master_weights or isinstance(optimizer, FusedOptimizer)):
            _cast_state(optimizer)
        vars(optimizer)["_amp_scaling"] = Scaling(optimizer, master_weights=level.master_weights)
    _amp_state.initialized, _amp_state.verbosity = True, verbosity
    _amp_state.loss_scalers = scalers
    _amp_state.casting_devices = {device_type(m) for m in model_list if level.patch_torch_functions}
    settings = ", ".join(f"{name}={value}" for name, value in vars(level).items())
    _amp_state.say(f"Selected optimization level {opt_level}: {settings}")
    return result


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Gives the loss to call `backward` on. Afterwards `master_params` have true gradients."""
    scalers = _amp_state.scalers_for("scale_loss")
    if not scalers:
        yield loss
        return
    if loss_id not in range(len(scalers)):
        raise ApexError(f"loss_id is {loss_id!r}, but num_losses was {len(scalers)}. Raise that.")
    if model is not None:
        no_effect("scale_loss(model=)")
    if delay_overflow_check:
        no_effect("delay_overflow_check", "gradients are checked as they are unscaled")
    scaler, scalings = scalers[loss_id], [_scaling_of(o) for o in _optimizers(optimizers)]
    if not scalings:
        raise ApexError("amp.scale_loss needs the optimizers whose gradients the loss makes.")
    scaling.scale(scalings, scaler)
    yield loss.float() * scaler.loss_scale()
    if not delay_unscale and scaling.unscale(scalings, scaler):
        _amp_state.say(
            f"Gradient overflow. The step is skipped, and the scale of loss {loss_id} "
            f"is now {scaler.loss_scale()}."
        )


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer updates, whose gradients are the ones to clip."""
    for group in optimizer.param_groups:
        yield from group["params"]


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    state = {} if destination is None else destination
    state.update({key: s.state_dict() for key, s in _named_scalers("state_dict").items()})
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    scalers = _named_scalers("load_state_dict")
    if unknown := [key for key in state_dict if not str(key).startswith("loss_scaler")]:
        raise ApexError(f"this is not from amp.state_dict: it has the keys {unknown}.")
    if scalers and scalers.keys() != state_dict.keys():
        warnings.warn(
            f"the state has {len(state_dict)} loss scalers, but num_losses is {len(scalers)}. "
            "Those that are in both are loaded.",
            stacklevel=2,
        )
    for key in scalers.keys() & state_dict.keys():
        scalers[key].load_state_dict(state_dict[key])


def _named_scalers(call: str) -> dict[str, LossScaler]:
    return {f"loss_scaler{n}": scaler for n, scaler in enumerate(_amp_state.scalers_for(call))}


def _scalers(count: int, scale: float | str, least: float | None, most: float) -> list[LossScaler]:
    if not (isinstance(count, int) and count > 0):
        raise ApexError(f"num_losses must be a whole number above 0, but is {count!r}.")
    most = checked_scale("max_loss_scale", most)
    least = checked_scale("min_loss_scale", least) if least else 0.0
    if least > most:
        raise ApexError(f"min_loss_scale is {least}, which is above max_loss_scale, {most}.")
    dynamic = scale == "dynamic"
    first = _FIRST_SCALE if dynamic else float(scale)
    return [LossScaler(first, dynamic=dynamic, least=least, most=most) for _ in range(count)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _optimizers(given: Any) -> list[Optimizer]:
    listed = [] if given is None else _listed(given)
    optimizers = [item.optim if isinstance(item, LARC) else item for item in listed]
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise ApexError(f"amp takes torch optimizers, but got a {type(optimizer).__name__}.")
    return list(dict.fromkeys(optimizers))


def _scaling_of(optimizer: Optimizer) -> Scaling:
    found = getattr(optimizer, "_amp_scaling", None)
    if not isinstance(found, Scaling):
        raise ApexError(
            f"this {type(optimizer).__name__} has not been through amp.initialize. Pass it there, "
            "after wrapping it in any other optimizer."
        )
    return found


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ApexError(f"amp takes torch modules as models, but got a {type(model).__name__}.")
    if isinstance(model, _WRAPPERS):
        raise ApexError(f"call amp.initialize before wrapping the model in {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise ApexError(
                f"amp.initialize takes an fp32 model, but {name} is {parameter.dtype}. "
                "Leave the cast to amp."
            )


def _prepare_model(model: nn.Module, level: levels.Level, outputs: torch.dtype | None) -> None:
    narrows = level.cast_model_type != torch.float32
    if narrows:
        cast_weights(model, level.cast_model_type, keep_batchnorm_fp32=level.keep_batchnorm_fp32)
        model.register_state_dict_post_hook(_save_as_fp32)
    if narrows or level.patch_torch_functions or outputs is not None:
        inputs = level.cast_model_type if narrows else None
        cast_calls(model, Casts(inputs, level.patch_torch_functions or None, outputs))
    if level.patch_torch_functions:
        spare_cpu_lstms(model)


def _cast_state(optimizer: Optimizer) -> None:
    for weight, state in optimizer.state.items():
        if weight.dtype.itemsize == 2:
            state.update(cast_floats({k: v for k, v in state.items() if k != "step"}, weight.dtype))


def _save_as_fp32(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A checkpoint does not depend on the level. Parameters, from `keep_vars`, stay themselves."""
    for key, value in state.items():
        if key.startswith(prefix) and not isinstance(value, nn.Parameter):
            state[key] = cast_floats(value, torch.float32)
            if isinstance(value, Tensor) and state[key] is not value:
                widened.originals[state[key]] = value
