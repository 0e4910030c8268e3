"""An optimizer's state while the core holds its moments, once for all workers of the host."""

import os
import sys
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ripstop import _core
from ripstop.errors import UsageError
from ripstop.tensors import is_shared, view_at

State = dict[Tensor, Any]
NAMES = ((), ("momentum_buffer",), ("exp_avg", "exp_avg_sq"))
"""torch's names for a parameter's moments, by their number."""
_MOST_STEPS = 2**24  # Where torch's count, a float32, stops too.


@dataclass(slots=True)
class Slot:
    """A parameter's part in the fused update."""

    index: int
    """Among the parameters of the pass."""
    parameter: Tensor = field(compare=False)
    names: tuple[str, ...]
    """Of its moments."""
    steps: int = field(default=0, compare=False)

    def counts_steps(self) -> bool:
        return len(self.names) == 2

    def read(self, state: State) -> list[Tensor]:
        """Takes `steps` from `state`, and returns the moments in the parameter's order."""
        entry = state.get(self.parameter, {})
        if not self.names or entry.get(self.names[0]) is None:
            self.steps = 0
            return []
        self.steps = int(entry["step"]) if self.counts_steps() else 1
        for name in self.names:
            if entry[name].stride() != self.parameter.stride():
                entry[name] = self.new_moment().copy_(entry[name])
        return [entry[name] for name in self.names]

    def new_moment(self) -> Tensor:
        return torch.empty_like(self.parameter, requires_grad=False)

    def add_step(self) -> None:
        self.steps = min(self.steps + 1, _MOST_STEPS)

    def count_step(self, state: State, moments: Sequence[Tensor | None]) -> None:
        """Notes an update in `state`. The first gives it `moments`."""
        self.add_step()
        if not self.names:
            return
        entry = state[self.parameter]
        if self.counts_steps():
            if "step" not in entry:
                entry["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            entry["step"].fill_(self.steps)
        for name, moment in zip(self.names, moments, strict=True):
            if entry.get(name) is None:
                entry[name] = moment


class Loan(MutableMapping[Tensor, Any]):
    """Stands in for `optimizer.state`. Any use copies the moments back, and ends the loan.

    So the script always sees the true state, and the next update sees what the script has changed.
    """

    def __init__(
        self, optimizer: Optimizer, core: _core.Job, slots: list[Slot], terms: object
    ) -> None:
        """Follows a shared update. It lasts only through further ones on the same `terms`."""
        self.slots = slots
        self.terms = terms
        self.state: State = optimizer.state
        self._optimizer = weakref.ref(optimizer)
        self._core: _core.Job | None = core
        self._forms = [(slot.parameter.shape, slot.parameter.stride()) for slot in slots]
        self._pid = os.getpid()
        optimizer.state = self  # type: ignore[assignment]

    def stands_in(self) -> bool:
        return getattr(self._optimizer(), "state", None) is self

    def is_live_for(self, optimizer: Optimizer) -> bool:
        return self._core is not None and self._optimizer() is optimizer

    def release_copies(self) -> None:
        for slot in self.slots:
            if slot.steps and slot.names:
                self.state[slot.parameter].update(dict.fromkeys(slot.names))

    def _views(self) -> Iterator[tuple[Slot, dict[str, Tensor]]]:
        if self._core is not None and os.getpid() != self._pid:
            raise UsageError(
                "a forked process cannot read the state of an optimizer that the Trainer has "
                "fused. Call optimizer.state_dict() before the fork."
            )
        for slot, (shape, stride) in zip(self.slots, self._forms, strict=True):
            if self._core is not None and slot.steps and slot.names:
                views = _moments_in(self._core, slot, shape.numel())
                yield slot, {name: flat.as_strided(shape, stride) for name, flat in views}

    def end(self) -> State:
        for slot, views in self._views():
            entry = self.state[slot.parameter]
            for name, view in views.items():
                entry[name] = view.clone() if entry[name] is None else entry[name].copy_(view)
            if slot.counts_steps():
                entry["step"].fill_(slot.steps)
        self._core = self.terms = None
        if self.stands_in():
            vars(self._optimizer())["state"] = self.state
        return self.state

    def view(self) -> State:
        """The state without a copy, to be read before the next update."""
        state = dict(self.state)
        for slot, views in self._views():
            state[slot.parameter] = state[slot.parameter] | views
            if slot.counts_steps():
                state[slot.parameter]["step"].fill_(slot.steps)
        return state

    def __getitem__(self, key: Tensor) -> Any:
        return self.end()[key]

    def __setitem__(self, key: Tensor, value: Any) -> None:
        self.end()[key] = value

    def __delitem__(self, key: Tensor) -> None:
        del self.end()[key]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.end())

    def __len__(self) -> int:
        return len(self.end())

    # Those of Mapping would go through __getitem__, which adds entries to a defaultdict.
    def __contains__(self, key: object) -> bool:
        return key in self.end()

    def get(self, key: Tensor, default: Any = None) -> Any:
        return self.end().get(key, default)

    def pop(self, key: Tensor, *default: Any) -> Any:
        return self.end().pop(key, *default)

    def setdefault(self, key: Tensor, default: Any = None) -> Any:
        return self.end().setdefault(key, default)

    def copy(self) -> State:
        return self.end().copy()

    def __repr__(self) -> str:
        return repr(self.end())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.end().__reduce_ex__(protocol)


def _moments_in(core: _core.Job, slot: Slot, elements: int) -> Iterator[tuple[str, Tensor]]:
    for number, name in enumerate(slot.names):
        yield name, view_at(core.moment(slot.index, number), torch.float32, [elements])


def loan_of(optimizer: Optimizer) -> Loan | None:
    state: object = optimizer.state
    if not isinstance(state, Loan):
        return None
    if state.is_live_for(optimizer):
        return state
    vars(optimizer)["state"] = state.end()  # The script has put it there.
    return None


@contextmanager
def viewed(optimizer: Optimizer) -> Iterator[None]:
    """Lets the optimizer's state be read, but not written, without ending its loan."""
    loan, state = loan_of(optimizer), optimizer.state
    if loan is not None:
        optimizer.state = loan.view()  # type: ignore[assignment]
    try:
        yield
    finally:
        optimizer.state = state


def is_referred_to(optimizer: Optimizer) -> bool:
    """Whether the script has a way to the state other than through `optimizer.state`."""
    if _references(vars(optimizer), "state") > _ONE_OWNER:
        return True
    if any(_references(optimizer.state, key) > _ONE_OWNER for key in optimizer.state):
        return True
    return any(
        _references(entry, name) > _ONE_OWNER or is_shared(entry[name])
        for entry in optimizer.state.values()
        for name in entry
        if isinstance(entry[name], Tensor)
    )


def _references(owner: dict[Any, Any], key: object) -> int:
    return sys.getrefcount(owner[key])


_ONE_OWNER = _references({0: object()}, 0)
