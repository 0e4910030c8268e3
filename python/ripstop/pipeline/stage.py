"""One stage's share of the model's own `forward`.

Earlier blocks are not run. They return zeros of the shapes that they gave in the stage before, so
the code between them still makes its masks and positions. At the stage's first block the real
activations and the random state take their place, and the next stage's first block ends the call.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ripstop import randomness
from ripstop.errors import UsageError
from ripstop.pipeline.blocks import Arguments, intercepted, tensors_in, with_tensors
from ripstop.pipeline.layout import Layout
from ripstop.pipeline.message import Message

_SAME_WAY = "A split model must call the same blocks in the same order for every batch."


@dataclass
class Flight:
    """A micro-batch between its forward and its backward pass."""

    result: Any = None
    """Of the whole call, on the last stage."""
    onward: Message = field(default_factory=Message)
    outputs: list[Tensor] = field(default_factory=list)
    input_gradients: list[Tensor | None] = field(default_factory=list)

    def backward(self, received: Message) -> None:
        """On any stage but the last."""
        pairs = [
            (output, received.get(entry, output.device))
            for output, entry in zip(self.outputs, received.head["gradients"], strict=True)
            if entry is not None and output.requires_grad
        ]
        if pairs:
            outputs, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, gradients)

    def answer(self) -> Message:
        """For the stage before, once the backward pass has run."""
        message = Message()
        gradients = [None if g is None else message.put(g) for g in self.input_gradients]
        message.head["gradients"] = gradients
        return message


class Stage:
    def __init__(self, model: nn.Module, layout: Layout, number: int, device: torch.device) -> None:
        self.number = number
        self.layout = layout
        self.device = device
        self.is_last = number == len(layout.cuts)
        self._blocks = {name: model.get_submodule(name) for name in layout.blocks}

    def forward(self, call: Callable[[], Any], received: Message) -> Flight:
        """`call` runs the model once."""
        run = _Run(self, received)
        try:
            with intercepted(self._blocks, run.intercept):
                run.flight.result = call()
        except _Leaving:
            return run.flight
        if not (run.entered and self.is_last):
            missed = self.layout.cuts[self.number if run.entered else self.number - 1]
            raise UsageError(f"the model has not called {missed.block}. {_SAME_WAY}")
        return run.flight


class _Leaving(BaseException):
    """No `except Exception` of the model's must stop it."""


class _Entry(torch.autograd.Function):
    """Makes a tensor require a gradient, and catches that. As a leaf it could not be changed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor, caught: list[Any], index: int) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        ctx.caught, ctx.index = caught, index
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        ctx.caught[ctx.index] = gradient
        return None, None, None, None


class _Run:
    def __init__(self, stage: Stage, received: Message) -> None:
        self.flight = Flight()
        self.entered = stage.number == 0
        self._stage = stage
        self._received = received
        self._earlier = deque(received.head.get("calls", ()))
        self._calls: list[tuple[str, Any]] = []

    def intercept(self, name: str, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        stage, cuts = self._stage, self._stage.layout.cuts
        if not self.entered and name == cuts[stage.number - 1].block:
            arguments = self._enter(arguments)
        if not self.entered:
            if not self._earlier or self._earlier[0][0] != name:
                raise UsageError(f"the model calls {name} in one stage only. {_SAME_WAY}")
            result = self._received.stand_in(self._earlier.popleft()[1], stage.device)
        elif not stage.is_last and name == cuts[stage.number].block:
            self._leave(tensors_in(arguments), cuts[stage.number].inputs)
            raise _Leaving
        elif stage.number in stage.layout.blocks[name]:
            result = run(arguments)
        else:
            raise UsageError(f"the model calls {name}, which another stage holds. {_SAME_WAY}")
        if not stage.is_last:
            self._calls.append((name, self.flight.onward.sketch(result)))
        return result

    def _leave(self, arguments: dict[str, Tensor], wanted: list[str]) -> None:
        message = self.flight.onward
        paths: dict[Tensor, list[str]] = {}
        for path in filter(arguments.__contains__, wanted):
            paths.setdefault(arguments[path], []).append(path)
        self.flight.outputs = list(paths)
        inputs = [(at, message.put(tensor), tensor.requires_grad) for tensor, at in paths.items()]
        generators, rest = randomness.state()
        message.head = {
            "inputs": inputs,
            "calls": self._calls,
            "random": (list(map(message.put, generators)), rest),
        }

    def _enter(self, arguments: Arguments) -> Arguments:
        received, present = self._received, tensors_in(arguments)
        replaced: dict[str, Tensor] = {}
        caught = self.flight.input_gradients
        anchor = torch.empty(0, requires_grad=True)
        for paths, entry, requires_grad in received.head["inputs"]:
            tensor = received.get(entry, self._stage.device)
            # In place if possible, since the caller may use it again: x = x + block(x).
            if (old := present.get(paths[0])) is not None and not old._is_view():
                old.detach_().data, tensor = tensor, old
            if requires_grad:
                tensor = _Entry.apply(anchor, tensor, caught, len(caught))
            caught.append(None)
            replaced |= dict.fromkeys(paths, tensor)
        generators, rest = received.head["random"]
        randomness.set_state([received.get(g, torch.device("cpu")) for g in generators], rest)
        self.entered = True
        changed: Arguments = with_tensors(arguments, replaced)
        return changed
