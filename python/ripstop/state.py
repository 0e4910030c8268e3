"""The state that hand-overs and checkpoints carry."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop import _core, optimizer_state, values
from ripstop.buffers import Slot, slots_of
from ripstop.errors import MismatchError, RipstopError, UsageError
from ripstop.tensors import Outgoing, RawSnapshot, borrow, storable
from ripstop.weights import plain_name, tensors_of


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class CarriedState:
    """The core calls `capture` and `restore` at boundaries."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], objects: Mapping[str, Stateful]
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.objects = dict(objects)
        self.variables: dict[Any, Any] = {}
        self._outgoing: Outgoing | None = None
        for name, item in objects.items():
            if isinstance(item, Optimizer):
                raise UsageError(
                    f"state[{name!r}] is an optimizer, whose gradients would not be summed there. "
                    "Pass lists of models and optimizers as the first two arguments."
                )
            if not isinstance(item, Stateful):
                raise UsageError(
                    f"state[{name!r}] is a {type(item).__name__}, which has no state_dict and "
                    "load_state_dict. Add them, or keep plain values in job.state."
                )
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise UsageError("the model has lazy parameters. Run one batch through it first.")
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise UsageError(
                    f"{name} is on the meta device, so it has no values. Give it some with "
                    "ripstop.load_weights(model, path)."
                )

    def parameters(self) -> dict[str, Tensor]:
        """The model's, and any others that an optimizer trains. Tied ones appear once."""
        named: dict[str, Tensor] = {
            f"model.{plain_name(name)}": p for name, p in self.model.named_parameters()
        }
        known = set(named.values())
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        others = dict.fromkeys(p for group in groups for p in group["params"] if p not in known)
        return named | {f"optimizer.parameter.{i}": p for i, p in enumerate(others)}

    def held(self) -> dict[str, Tensor]:
        """The parameters that this worker has."""
        return {name: p for name, p in self.parameters().items() if self._holds(name)}

    def slots(self) -> list[Slot]:
        """Likewise for the buffers."""
        return [slot for slot in slots_of(self.model) if self._holds(f"model.{slot.name}")]

    # A split model's state overrides the next five.

    def weights(self) -> dict[str, Tensor]:
        """The part of the model's state_dict that this worker has."""
        return tensors_of(self.model.state_dict())

    def _holds(self, name: str) -> bool:
        return True

    def _label(self, name: str, *, differs: bool) -> str:
        """The name of a field, which perhaps `differs` from stage to stage."""
        return name

    def _load(self, parameter: Tensor, saved: Tensor, *, may_keep: bool) -> None:
        storable(parameter).copy_(saved)

    def spoilt_parameter(self) -> str | None:
        """The name of a trained parameter with a NaN in it."""
        trained = ((name, p.detach()) for name, p in self.held().items() if p.requires_grad)
        # The sum is only the quick way to a no.
        return next((name for name, p in trained if p.sum().isnan() and p.isnan().any()), None)

    def _modules(self) -> dict[str, nn.Module]:
        """Where torch.compile has wrapped a module, this has the module itself."""
        return {plain_name(name): module for name, module in self.model.named_modules()}

    def _frozen(self, tensors: Iterable[str]) -> list[str]:
        """Frozen parameters, and their namesakes in copies of the model, such as the best."""
        named = self.model.named_parameters(remove_duplicate=False)
        names = {plain_name(name) for name, parameter in named if not parameter.requires_grad}

        def is_frozen(path: str) -> bool:
            if path.startswith("model."):
                return path.removeprefix("model.") in names
            parts = path.split(".")
            return any(".".join(parts[i:]) in names for i in range(1, len(parts)))

        return [path for path in tensors if is_frozen(path)] if names else []

    def _outline(self, parameters: Mapping[str, Tensor]) -> dict[str, str]:
        """What another script must have in common with this one."""
        outline = {
            f"parameter {name.removeprefix('model.')}": (
                f"{str(p.dtype).removeprefix('torch.')} {list(p.shape)}"
            )
            for name, p in parameters.items()
        }
        outline |= {f"buffer {slot.name}": "a buffer" for slot in slots_of(self.model)}
        outline["optimizer"] = ", ".join(type(item).__name__ for item in self.optimizers)
        return outline | {f"state {n!r}": type(item).__name__ for n, item in self.objects.items()}

    def _modules_with_extra_state(self) -> dict[str, nn.Module]:
        return {
            name: module
            for name, module in self._modules().items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and self._holds(f"model.{name}._extra_state")
        }

    def capture(self) -> RawSnapshot:
        if (spoilt := self.spoilt_parameter()) is not None:  # It must not displace a checkpoint.
            raise RipstopError(
                f"{spoilt} holds NaN, so a gradient or an update was not finite. Check the samples "
                "and the model, or start anew with a lower learning rate."
            )
        parameters = self.parameters()
        tensors = self.held()
        for slot in self.slots():
            if (buffer := slot.get()) is not None:
                tensors[f"model.{slot.name}"] = buffer
        parts = {
            "outline": self._outline(parameters),
            "requires_grad": [name for name, p in parameters.items() if p.requires_grad],
            "training": [name for name, m in self._modules().items() if m.training],
            "extra_state": {
                name: module.get_extra_state()
                for name, module in self._modules_with_extra_state().items()
            },
            "optimizers": [
                optimizer_state.capture(item, parameters, self._holds) for item in self.optimizers
            ],
            "job.state": self.variables,
        }
        parts |= {_key(name, item): item.state_dict() for name, item in self.objects.items()}
        fields = {
            name: values.encode(part, name, tensors, skip_code=name != "job.state")
            for name, part in parts.items()
        }
        fields["frozen"] = values.encode(self._frozen(tensors), "frozen", {})
        self._outgoing = Outgoing(tensors)
        by_stage = {"frozen", "extra_state", *self._sized_like_model()}
        labelled = [(self._label(n, differs=n in by_stage), text) for n, text in fields.items()]
        return self._outgoing.raw, labelled

    def _sized_like_model(self) -> set[str]:
        """The fields with tensors for each parameter."""
        objects = self.objects.items()
        return {"optimizers", *(_key(n, o) for n, o in objects if hasattr(o, "_change_weights"))}

    def release(self) -> None:
        """Frees the copies that the last `capture` had to make."""
        self._outgoing = None

    def restore(self, snapshot: RawSnapshot, memory: _core.Lease | None = None) -> None:
        """With `memory`, large tensors may stay where they are."""
        tensors = borrow(snapshot[0], memory)
        kept = self._sized_like_model() if memory else set()
        parts: dict[str, Any] = {}
        for label, text in snapshot[1]:
            name = re.sub(r"@\d+$", "", label)
            part = values.decode(text, tensors, copy=name not in kept)
            parts[name] = _joined(parts[name], part) if name in parts else part
        parameters = self.parameters()
        _check_outline(parts["outline"], self._outline(parameters))

        trainable, training = set(parts["requires_grad"]), set(parts["training"])
        for name, parameter in parameters.items():
            if self._holds(name):
                self._load(parameter, tensors[name], may_keep=memory is not None)
            parameter.requires_grad_(name in trainable)
        for slot in self.slots():
            slot.set(tensors.get(f"model.{slot.name}"))
        for name, module in self.model.named_modules():
            module.training = plain_name(name) in training
        for name, module in self._modules_with_extra_state().items():
            module.set_extra_state(parts["extra_state"][name])
        for name, item in self.objects.items():
            item.load_state_dict(_with_own_code(parts[_key(name, item)], item))
        # Last, because loading a scheduler may set the learning rates.
        for optimizer, saved in zip(self.optimizers, parts["optimizers"], strict=True):
            optimizer_state.restore(optimizer, parameters, saved)
        values.refill(self.variables, parts["job.state"])


def _key(name: str, item: Stateful) -> str:
    return f"{'state' if getattr(item, 'audited', True) else 'unaudited'}.{name}"


def _joined(first: Any, second: Any) -> Any:
    """What two stages have of one field. Where both have a value, it is the same."""
    if isinstance(first, dict) and isinstance(second, dict):
        first.update({k: _joined(first[k], v) if k in first else v for k, v in second.items()})
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        first[:] = map(_joined, first, second)
    return first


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
