"""An optimizer's state and groups, with parameters by name instead of by position."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ripstop import moments
from ripstop.tensors import replace_tensors
from ripstop.values import is_code


def capture(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], holds: Callable[[str], bool]
) -> dict[str, Any]:
    name_of = {parameter: name for name, parameter in parameters.items()}
    with moments.viewed(optimizer):
        packed = optimizer.state_dict()
    names = {
        index: name_of[parameter]
        for saved, group in zip(packed["param_groups"], optimizer.param_groups, strict=True)
        for index, parameter in zip(saved["params"], group["params"], strict=True)
    }
    state = {names.get(key, key): value for key, value in packed["state"].items()}
    held = {name: value for name, value in state.items() if holds(name)}
    return packed | {
        # Loading gives each tensor its parameter's device, and they need not all fit on one.
        "state": replace_tensors(held, Tensor.cpu),
        "param_groups": [
            group | {"params": [names[index] for index in group["params"]]}
            for group in packed["param_groups"]
        ],
    }


def restore(optimizer: Optimizer, parameters: Mapping[str, Tensor], saved: dict[str, Any]) -> None:
    names = [name for group in saved["param_groups"] for name in group["params"]]
    index_of = {name: index for index, name in enumerate(names)}
    # The job may have added groups since it began, so the optimizer takes the saved ones' form.
    present = optimizer.param_groups
    groups, packed_groups = [], []
    for number, group in enumerate(saved["param_groups"]):
        own = present[number] if number < len(present) else optimizer.defaults
        code = {key: value for key, value in own.items() if is_code(value)}
        groups.append(own | {"params": [parameters[name] for name in group["params"]]})
        packed_groups.append(code | group | {"params": [index_of[n] for n in group["params"]]})
    optimizer.param_groups = groups
    state = {index_of.get(key, key): value for key, value in saved["state"].items()}
    optimizer.load_state_dict(saved | {"state": state, "param_groups": packed_groups})
    # The script may hold the list of groups, or one of them, and torch has made new ones.
    for own, loaded in zip(present, optimizer.param_groups, strict=False):
        own.clear()
        own.update(loaded)
    present[:] = present[: len(groups)] + optimizer.param_groups[len(present) :]
    optimizer.param_groups = present

    # torch casts all state to its parameter's type, which would round, say, NAdam's float32
    # scalars beside a bfloat16 parameter.
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        for name in index_of.keys() & saved["state"].keys():
            parameter = parameters[name]
            optimizer.state[parameter] = _placed(saved["state"][name], optimizer.state[parameter])


def _placed(saved: Any, loaded: Any) -> Any:
    """`saved`, on the devices that torch has chosen for `loaded`."""
    if isinstance(saved, Tensor):
        return saved.to(loaded.device)
    if isinstance(saved, dict):
        saved.update({key: _placed(item, loaded[key]) for key, item in saved.items()})
    elif isinstance(saved, list):
        saved[:] = map(_placed, saved, loaded)
    return saved
