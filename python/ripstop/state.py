"""The state that hand-overs and checkpoints carry."""

import io
import pickle
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop import optimizer_state, values
from ripstop.buffers import slots_of
from ripstop.errors import MismatchError, UsageError
from ripstop.tensors import Outgoing, RawSnapshot, borrow, storable


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class CarriedState:
    """The core calls `capture` and `restore` at boundaries."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, objects: Mapping[str, Stateful]
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.objects = dict(objects)
        self.variables: dict[Any, Any] = {}
        self._outgoing: Outgoing | None = None
        for name, item in objects.items():
            if not isinstance(item, Stateful):
                raise UsageError(
                    f"state[{name!r}] is a {type(item).__name__}, which has no state_dict and "
                    "load_state_dict. Add them, or keep plain values in job.state."
                )
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise UsageError("the model has lazy parameters. Run one batch through it first.")

    def parameters(self) -> dict[str, Tensor]:
        """The model's, and any others that the optimizer trains. Tied ones appear once."""
        named: dict[str, Tensor] = {f"model.{n}": p for n, p in self.model.named_parameters()}
        known = set(named.values())
        others = (p for g in self.optimizer.param_groups for p in g["params"] if p not in known)
        return named | {f"optimizer.parameter.{i}": p for i, p in enumerate(others)}

    def _outline(self, parameters: Mapping[str, Tensor]) -> dict[str, str]:
        """What another script must have in common with this one."""
        outline = {
            f"parameter {name.removeprefix('model.')}": (
                f"{str(p.dtype).removeprefix('torch.')} {list(p.shape)}"
            )
            for name, p in parameters.items()
        }
        outline |= {f"buffer {slot.name}": "a buffer" for slot in slots_of(self.model)}
        outline["optimizer"] = type(self.optimizer).__name__
        return outline | {f"state {n!r}": type(item).__name__ for n, item in self.objects.items()}

    def _modules_with_extra_state(self) -> dict[str, nn.Module]:
        return {
            name: module
            for name, module in self.model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def capture(self) -> RawSnapshot:
        parameters = self.parameters()
        tensors = dict(parameters)
        for slot in slots_of(self.model):
            if (buffer := slot.get()) is not None:
                tensors[f"model.{slot.name}"] = buffer
        parts = {
            "outline": self._outline(parameters),
            "requires_grad": [name for name, p in parameters.items() if p.requires_grad],
            "training": [name for name, m in self.model.named_modules() if m.training],
            "extra_state": {
                name: module.get_extra_state()
                for name, module in self._modules_with_extra_state().items()
            },
            "optimizer": optimizer_state.capture(self.optimizer, parameters),
            "job.state": self.variables,
        }
        parts |= {f"state.{name}": item.state_dict() for name, item in self.objects.items()}
        fields = [
            (name, values.encode(part, name, tensors, skip_code=name != "job.state"))
            for name, part in parts.items()
        ]
        self._outgoing = Outgoing(tensors)
        return self._outgoing.raw, fields

    def release(self) -> None:
        """Frees the copies that the last `capture` had to make."""
        self._outgoing = None

    def restore(self, snapshot: RawSnapshot) -> None:
        tensors = borrow(snapshot[0])
        parts = {name: values.decode(text, tensors) for name, text in snapshot[1]}
        parameters = self.parameters()
        _check_outline(parts["outline"], self._outline(parameters))

        trainable, training = set(parts["requires_grad"]), set(parts["training"])
        for name, parameter in parameters.items():
            storable(parameter).copy_(tensors[name])
            parameter.requires_grad_(name in trainable)
        for slot in slots_of(self.model):
            slot.set(tensors.get(f"model.{slot.name}"))
        for name, module in self.model.named_modules():
            module.training = name in training
        for name, module in self._modules_with_extra_state().items():
            module.set_extra_state(parts["extra_state"][name])
        for name, item in self.objects.items():
            item.load_state_dict(_with_own_code(parts[f"state.{name}"], item))
        # Last, because loading a scheduler may set the learning rates.
        optimizer_state.restore(self.optimizer, parameters, parts["optimizer"])
        self.variables.clear()
        self.variables.update(parts["job.state"])


def _check_outline(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    for name in (*theirs, *ours):
        if theirs.get(name) != ours.get(name):
            raise MismatchError(
                f"its {name} is {theirs.get(name, 'missing')} and this script's is "
                f"{ours.get(name, 'missing')}.\nUse the same model, optimizer and state"
            )


def _with_own_code(saved: Any, item: Stateful) -> Any:
    """Puts back the functions that were left out of a state_dict."""
    own = item.state_dict()
    if isinstance(own, dict) and isinstance(saved, dict):
        saved.update({key: value for key, value in own.items() if values.is_code(value)})
    return saved


class BoundaryMark:
    """Tells whether the state is still that of the last boundary, without having copied it.

    A worker that fails in the inner loop can save its state for the retry. But the retry runs the
    step's code before the inner loop again, so whatever that code changed must not be saved.
    """

    def __init__(self, state: CarriedState) -> None:
        self._state = state
        self._groups = [dict(group) for group in state.optimizer.param_groups]
        self._stamp = self._take_stamp()

    def rewind(self) -> bool:
        """Undoes changes to the optimizer's groups. Returns whether nothing else has changed."""
        self._state.optimizer.param_groups = self._groups
        return self._take_stamp() == self._stamp

    def _take_stamp(self) -> bytes:
        state = self._state
        versions = [p._version for group in self._groups for p in group["params"]]
        objects = [item.state_dict() for item in state.objects.values()]
        stamp = io.BytesIO()
        _Stamper(stamp).dump((versions, objects, state.variables))
        return stamp.getvalue()


class _Stamper(pickle.Pickler):
    """Pickle as a fast way to compare plain values. Nothing ever loads its output."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, Tensor):
            content: Any = (
                value.tolist() if value.numel() == 1 and value.ndim == 0 else value._version
            )
        elif isinstance(value, np.ndarray | np.generic):
            content = value.tobytes()
        elif isinstance(value, Mapping):
            content = list(value.items())
        else:
            content = repr(value)
        return tuple, ((content,),)
