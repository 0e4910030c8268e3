"""The four levels, and the options that override them."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ripstop.compat.apex.amp.scaler import checked_scale
from ripstop.compat.apex.errors import ApexError


@dataclass(frozen=True)
class Level:
    cast_model_type: torch.dtype = torch.float32
    patch_torch_functions: bool = False
    keep_batchnorm_fp32: bool = False
    master_weights: bool = False
    loss_scale: float | str = 1.0


_LEVELS = {
    "O0": Level(),
    "O1": Level(patch_torch_functions=True, loss_scale="dynamic"),
    "O2": Level(torch.float16, keep_batchnorm_fp32=True, master_weights=True, loss_scale="dynamic"),
    "O3": Level(torch.float16),
}
_SWITCHES = {True: True, False: False, "True": True, "False": False}
_MODEL_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def choose(opt_level: Any, **options: Any) -> Level:
    """Options that are None keep the level's value."""
    if not (isinstance(opt_level, str) and opt_level in _LEVELS):
        raise ApexError(
            f"opt_level must be 'O0', 'O1', 'O2' or 'O3', but is {opt_level!r}. "
            "The first character is the capital letter O, not a zero."
        )
    given = {name: _parse(name, value) for name, value in options.items() if value is not None}
    level = replace(_LEVELS[opt_level], **given)
    of_half_weights = [
        name for name in ("keep_batchnorm_fp32", "master_weights") if given.get(name)
    ]
    if level.cast_model_type != torch.float32:
        of_half_weights.append(f"cast_model_type={level.cast_model_type}")
    if level.patch_torch_functions and of_half_weights:
        raise ApexError(
            f"{of_half_weights[0]} is for 16-bit weights, but with casts per operation "
            "(O1, or patch_torch_functions) the weights stay fp32. Choose O1 alone, or O2."
        )
    return level


def _parse(name: str, value: Any) -> Any:
    if name == "loss_scale":
        return (
            value if value == "dynamic" else checked_scale("loss_scale, unless 'dynamic',", value)
        )
    if name == "cast_model_type":
        if value is not False and value not in _MODEL_TYPES:
            raise ApexError(f"{name} must be one of {_MODEL_TYPES}, but is {value!r}.")
        return value or torch.float32
    if value not in list(_SWITCHES):
        raise ApexError(f"{name} must be True, False, 'True' or 'False', but is {value!r}.")
    return _SWITCHES[value]
