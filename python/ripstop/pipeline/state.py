"""The carried state of a split model: whole between calls, and within one only a stage's part."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ripstop import _core
from ripstop.errors import UsageError
from ripstop.pipeline.layout import Layout
from ripstop.pipeline.stage import Stage
from ripstop.pipeline.trial import absent
from ripstop.state import CarriedState, Stateful
from ripstop.tensors import RawSnapshot, is_aligned, is_borrowed, replace_tensors, storable
from ripstop.weights import plain_name

_CPU = torch.device("cpu")


class StagedState(CarriedState):
    """The core also calls `survey` and `assign`. The whole state is on the CPU."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], objects: Mapping[str, Stateful]
    ) -> None:
        super().__init__(model, optimizers, objects)
        self.device = _CPU
        self.companions: list[nn.Module] = []
        self.surveyor: Callable[[], _core.Split] | None = None
        self.stage: Stage | None = None
        self._split: _core.Split | None = None
        self._foreign: frozenset[str] = frozenset()
        self._forms: dict[Tensor, Tensor] = {}  # Of absent parameters, on the meta device.
        self._narrowed = False
        self._guard: RemovableHandle | None = None
        self._surveyed: list[str] = []  # What the model was made of when `_split` was decided.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_split": None}

    def survey(self) -> _core.Split:
        assert self.surveyor is not None
        if self._split is not None and self._surveyed == self._make_up():
            return self._split
        return self.surveyor()

    def _make_up(self) -> list[str]:
        return [*self.parameters(), *(name for name, _ in self.model.named_modules())]

    def assign(self, assignment: _core.Assignment | None) -> None:
        self.stage, self._foreign, self._narrowed = None, frozenset(), False
        if assignment is not None:
            self._split, self._surveyed = assignment.split, self._make_up()
            layout = Layout.read(self._split.layout)
            self.stage = Stage(self.model, layout, assignment.stage, self.device)
            self._foreign = layout.foreign_to(assignment.stage)

    def spoilt_parameter(self) -> str | None:
        """Looking through a whole model would read what is only mapped."""
        return super().spoilt_parameter() if self.stage else None

    def weights(self) -> dict[str, Tensor]:
        self._guard_model(False)
        try:
            return self._own_of(super().weights())
        finally:
            self._guard_model(bool(self._forms))

    def _guard_model(self, wanted: bool) -> None:
        if self._guard is not None:
            self._guard.remove()
        self._guard = self.model.register_state_dict_pre_hook(_refuse) if wanted else None

    def _own_of(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        held = set(self.held().values())
        aliases = self.model.named_parameters(remove_duplicate=False)
        known = {plain_name(name): parameter in held for name, parameter in aliases}
        return {
            name: tensor
            for name, tensor in state_dict.items()
            if known.get(name, f"model.{name}" not in self._foreign)
        }

    def narrow(self) -> None:
        """Frees what other stages hold, and takes the rest into this worker's own memory."""
        if self._narrowed:
            return
        self._narrowed = True
        self._free_foreign()
        held = set(self.held().values())
        for parameter in held:
            if is_borrowed(parameter) or parameter.device != self.device:
                parameter.data = parameter.detach().to(self.device, copy=True)
        for optimizer in self.optimizers:
            for parameter in [p for p in optimizer.state if isinstance(p, Tensor)]:
                entry = optimizer.state.pop(parameter)
                if parameter in held:
                    optimizer.state[parameter] = _owned(entry)
            if self.device != _CPU and optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # It follows the parameters.
        for item in self.objects.values():
            if hasattr(item, "_change_weights"):
                item._change_weights(lambda weights: _owned(self._own_of(weights)))
        self._move_others(self.device)
        _core.return_freed_memory()

    def _free_foreign(self) -> None:
        for name, parameter in self.parameters().items():
            parameter.grad = None
            if name in self._foreign and parameter not in self._forms:
                self._forms[parameter] = torch.empty_like(parameter, device="meta")
                parameter.data = absent(parameter, self.device)
        self._guard_model(bool(self._forms))

    def _move_others(self, device: torch.device) -> None:
        """All buffers, and the weights of a loss module, say, that nothing trains."""
        known = set(self.parameters().values())
        for companion in self.companions:
            for parameter in set(companion.parameters()) - known:
                parameter.data = parameter.data.to(device)
        for root in (self.model, *self.companions):
            for module in root.modules():
                for key, buffer in module._buffers.items():
                    module._buffers[key] = None if buffer is None else buffer.to(device)

    def _label(self, name: str, *, differs: bool) -> str:
        return f"{name}@{self.stage.number}" if differs and self.stage else name

    def _holds(self, name: str) -> bool:
        return name not in self._foreign

    def restore(self, snapshot: RawSnapshot, memory: _core.Lease | None = None) -> None:
        self._free_foreign()
        self._move_others(self.device if self.stage else _CPU)
        self._narrowed = False
        tensors, fields = snapshot
        if self.stage is not None:
            others = [n for n in range(len(self.stage.layout.cuts) + 1) if n != self.stage.number]
            fields = [f for f in fields if not f[0].endswith(tuple(f"@{n}" for n in others))]
        super().restore((tensors, fields), memory)
        self._guard_model(bool(self._forms))

    def _load(self, parameter: Tensor, saved: Tensor, *, may_keep: bool) -> None:
        form = self._forms.pop(parameter, parameter)
        fits = (saved.dtype, saved.stride()) == (form.dtype, form.stride()) and is_aligned(saved)
        if may_keep and fits:
            parameter.data = saved
            return
        parameter.data = torch.empty_like(form, device=self.device if self.stage else _CPU)
        storable(parameter).copy_(saved)


def _refuse(*_: object) -> None:
    raise UsageError(
        "during fit a worker has only its stage of a split model, so there is no state_dict. Save "
        "the model after fit, or take its weights from a checkpoint."
    )


def _owned(value: Any) -> Any:
    return replace_tensors(value, lambda tensor: tensor.clone() if is_borrowed(tensor) else tensor)
