"""What the stages of a split model tell each other between a step's gradient and its update."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ripstop import _core
from ripstop.pipeline.message import Message
from ripstop.pipeline.stage import Stage

T = TypeVar("T")


class Conference:
    """Every worker must make the same calls."""

    def __init__(self, core: _core.Job, stage: Stage, parameters: Mapping[str, Tensor]) -> None:
        self._core = core
        self._stages = range(len(stage.layout.cuts) + 1)
        self._own, self._device = stage.number, stage.device
        holders = stage.layout.holders
        by_name = {name: (p, holders.get(name, self._stages)) for name, p in parameters.items()}
        self._shared = {name: item for name, item in by_name.items() if len(item[1]) > 1}

    @property
    def has_ties(self) -> bool:
        return any(parameter.requires_grad for parameter, _ in self._shared.values())

    def _confer(self, messages: Sequence[Message]) -> list[Message]:
        """The answers last until the next call, and as long as `messages`."""
        return list(map(Message.view, self._core.confer([m.raw() for m in messages])))

    def gather(self, value: T) -> list[T]:
        """Each stage's plain value."""
        messages = [Message({"value": value}) for _ in self._stages]
        return [answer.head["value"] for answer in self._confer(messages)]

    def gather_norms(self, norms: Mapping[int, Tensor]) -> list[Tensor]:
        """Those of all stages, in the order of their keys."""
        own = [
            (place, norm.item(), str(norm.dtype).removeprefix("torch."))
            for place, norm in norms.items()
        ]
        merged: dict[int, Any] = {p: rest for part in self.gather(own) for p, *rest in part}
        return [
            torch.tensor(value, dtype=getattr(torch, dtype), device=self._device)
            for _, (value, dtype) in sorted(merged.items())
        ]

    def sum_tied_gradients(self) -> None:
        """All holders of a weight add their gradients in the order of the stages."""
        ties = {name: tie for name, tie in self._shared.items() if self._own in tie[1]}
        own = {name: p.grad.to_dense() for name, (p, _) in ties.items() if p.grad is not None}
        messages = [
            Message(tensors={name: g for name, g in own.items() if stage in ties[name][1]})
            for stage in self._stages
        ]
        answers = self._confer(messages)
        for name, (parameter, _) in ties.items():
            terms = [a.tensors[name].to(parameter.device) for a in answers if name in a.tensors]
            if terms:
                parameter.grad = torch.empty_like(parameter).copy_(sum(terms[1:], terms[0]))
