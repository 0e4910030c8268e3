"""Runs one micro-batch through a whole model, to time it and to hold a split against it."""

import math
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ripstop import randomness
from ripstop.buffers import BufferCopies, slots_of
from ripstop.pipeline.blocks import Arguments, intercepted, tensors_in
from ripstop.pipeline.layout import Layout
from ripstop.pipeline.message import Message
from ripstop.pipeline.stage import Flight, Stage
from ripstop.tensors import memory_of, packed

_ROUNDING = 1e-2  # Of a norm. It leaves room for bfloat16.
_Results = dict[str, Tensor]


def absent(parameter: Tensor, device: torch.device) -> Tensor:
    """What a worker has for another stage's parameter. It takes no memory, and any use shows."""
    value = math.nan if parameter.is_floating_point() or parameter.is_complex() else 0
    return torch.full((), value, dtype=parameter.dtype, device=device).expand(parameter.shape)


@dataclass(frozen=True)
class _Print:
    checksum: int
    norm: float

    @classmethod
    def of(cls, tensor: Tensor) -> "_Print":
        plain = packed("a gradient", tensor)
        wide = plain if plain.is_complex() or plain.dtype == torch.float64 else plain.float()
        return cls(zlib.crc32(memory_of(plain)), float(torch.linalg.vector_norm(wide)))

    def is_near(self, other: "_Print") -> bool:
        return self.checksum == other.checksum or math.isclose(
            self.norm, other.norm, rel_tol=_ROUNDING, abs_tol=1e-6
        )


class Trial:
    """Each run leaves the model as it was, and keeps no gradient for longer than it must."""

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], loss: Callable[[], Tensor]
    ) -> None:
        self._model = model
        self._parameters = parameters
        self._loss = loss

    @contextmanager
    def fresh(self) -> Iterator[None]:
        with randomness.preserved(), self._buffers().in_use():
            randomness.reseed(0)
            yield

    def _buffers(self) -> BufferCopies:
        return BufferCopies(slots_of(self._model))

    @contextmanager
    def _taking_gradients(
        self, take: Callable[[str, Tensor], object], *, but: Collection[str] = ()
    ) -> Iterator[None]:
        def hook_for(name: str) -> Callable[[Tensor], None]:
            def hook(parameter: Tensor) -> None:
                if parameter.grad is not None:
                    take(name, parameter.grad)
                    parameter.grad = None

            return hook

        with ExitStack() as hooks:
            for name, parameter in self._parameters.items():
                parameter.grad = None
                if parameter.requires_grad and name not in but:
                    hooks.enter_context(
                        parameter.register_post_accumulate_grad_hook(hook_for(name))
                    )
            yield
        for name in but:
            hook_for(name)(self._parameters[name])

    def times(self, firsts: Mapping[str, nn.Module]) -> dict[str, float]:
        """Seconds from each of these blocks to the next, forward and backward, at best."""
        runs = [self._time(firsts) for _ in range(3)]
        return {name: min(run[name] for run in runs) for name in firsts}

    def _time(self, firsts: Mapping[str, nn.Module]) -> dict[str, float]:
        names = list(firsts)
        marks: list[tuple[str, float]] = []  # Whose time begins when.

        def mark(name: str, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
            before = marks[-1][0]
            marks.append((name, time.perf_counter()))
            for tensor in tensors_in(arguments).values():
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: marks.append((before, time.perf_counter())))
            return run(arguments)

        # One pass over each gradient stands for adding it to the step's sum.
        with self.fresh(), self._taking_gradients(lambda _, gradient: gradient.mul_(1)):
            with intercepted({name: firsts[name] for name in names[1:]}, mark):
                marks.append((names[0], time.perf_counter()))
                loss = self._loss()
            _backward(loss)
            marks.append(("", time.perf_counter()))
        seconds = dict.fromkeys(names, 0.0)
        for (name, begin), (_, end) in pairwise(marks):
            seconds[name] += end - begin
        return seconds

    def difference(self, layout: Layout) -> str | None:
        """What the split model computes differently from the whole, if anything."""
        tied = [name for name in self._parameters if len(layout.holders[name]) > 1]
        whole = self._prints(lambda: self._run_whole(layout), tied)
        split = self._prints(lambda: self._run_split(layout), tied)
        unequal = [name for name in whole | split if whole.get(name) != split.get(name)]
        rounded = set(map(_gradient_of, tied))
        # Some kernels do not even repeat their own bits.
        if set(unequal) - rounded and self._prints(lambda: self._run_whole(layout), tied) != whole:
            rounded = set(unequal)
        rounded &= whole.keys() & split.keys()
        return next(
            (n for n in unequal if n not in rounded or not whole[n].is_near(split[n])), None
        )

    def _prints(self, run: Callable[[], _Results], tied: Collection[str]) -> dict[str, _Print]:
        prints: dict[str, _Print] = {}

        def take(name: str, gradient: Tensor) -> None:
            prints[_gradient_of(name)] = _Print.of(gradient)

        with self.fresh(), self._taking_gradients(take, but=tied):
            results = run()
        return {name: _Print.of(tensor) for name, tensor in results.items()} | prints

    def _run_whole(self, layout: Layout) -> _Results:
        buffers = self._buffers()
        with buffers.in_use():
            loss = _backward(self._loss())
        return _results(loss, [buffers] * (len(layout.cuts) + 1), layout)

    def _run_split(self, layout: Layout) -> _Results:
        buffers = [self._buffers() for _ in range(len(layout.cuts) + 1)]
        flights = self.fly(layout, self._loss, buffers)
        with buffers[-1].in_use():
            loss = _backward(flights[-1].result)
        while len(flights) > 1:
            answer = flights.pop().answer()
            with buffers[len(flights) - 1].in_use():
                flights[-1].backward(answer)
        return _results(loss, buffers, layout)

    def fly(
        self, layout: Layout, call: Callable[[], Any], buffers: Sequence[BufferCopies] = ()
    ) -> list[Flight]:
        """The forward pass of each stage, without the parameters of the others."""
        cpu = torch.device("cpu")
        flights: list[Flight] = []
        for number in range(len(layout.cuts) + 1):
            foreign = self._parameters.keys() & layout.foreign_to(number)
            kept = {p: p.data for p in map(self._parameters.__getitem__, foreign)}
            received = flights[-1].onward if flights else Message()
            try:
                for parameter in kept:
                    parameter.data = absent(parameter, cpu)
                randomness.reseed(0)
                with (buffers[number] if buffers else self._buffers()).in_use():
                    flights.append(Stage(self._model, layout, number, cpu).forward(call, received))
            finally:
                for parameter, data in kept.items():
                    parameter.data = data
        return flights


def _gradient_of(name: str) -> str:
    return f"the gradient of {name.removeprefix('model.')}"


def _results(loss: Tensor, buffers: Sequence[BufferCopies], layout: Layout) -> _Results:
    return {"the loss": loss} | {
        f"the buffer {name} in stage {stage}": buffer
        for stage, own in enumerate(buffers)
        for name, buffer in own.current().items()
        if stage in layout.holders.get(f"model.{name}", [stage])
    }


def _backward(loss: Tensor) -> Tensor:
    if loss.requires_grad:
        loss.backward()
    return loss.detach()
