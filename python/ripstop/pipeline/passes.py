"""A stage's part in a step's gradient and in an evaluation. The core says what comes when."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ripstop import _core, devices, evaluation, randomness
from ripstop.buffers import BufferCopies
from ripstop.loader import Loader
from ripstop.objective import Forward
from ripstop.pipeline.message import Message
from ripstop.pipeline.stage import Flight, Stage
from ripstop.pipeline.state import StagedState
from ripstop.source import Order
from ripstop.step import Body, Step
from ripstop.tensors import Outgoing


@dataclass
class _Held:
    """What a stage keeps of a micro-batch until its backward pass."""

    body: Body
    buffers: BufferCopies
    flight: Flight
    kept_input: Message | None = None
    """In place of the flight's graph, if that is to be computed again."""


class GradientPass:
    """`forward(batch)` runs the model, and on the last stage `account(result)` follows it up."""

    def __init__(
        self,
        step: Step,
        state: StagedState,
        forward: Callable[[Any], Forward],
        account: Callable[[Forward], None],
        *,
        recompute: bool,
    ) -> None:
        assert state.stage is not None
        self._step, self._loop = step, step._loop
        self._slots, self._stage = state.slots(), state.stage
        self._forward, self._account = forward, account
        self._recompute = recompute

    def run(self) -> None:
        held: dict[int, _Held] = {}
        with self._step._passing():
            while (task := self._loop.core.next_task()) is not None:
                if task.first:
                    held.clear()
                if task.backward:
                    self._go_back(task, held.pop(task.batch.engine))
                else:
                    held[task.batch.engine] = self._go_forward(task)

    def _go_forward(self, task: _core.Task) -> _Held:
        held = _Held(self._step._load(task.batch), BufferCopies(self._slots), Flight())
        if held.body.loaded.samples:
            received = Message.view(task.received)
            if self._recompute:
                held.kept_input = received.copy()
            # Unlike no_grad, this leaves the choice of kernels as it is.
            forgetting = torch.autograd.graph.saved_tensors_hooks(_forget, _forget)
            with forgetting if self._recompute else nullcontext():
                self._fly(held, task.batch.compute_seed, received)
        self._loop.core.hand_on(held.flight.onward.raw())
        held.flight.onward = Message()
        if self._recompute:
            held.flight = Flight()
        return held

    def _fly(self, held: _Held, seed: int, received: Message) -> None:
        randomness.reseed(seed)
        # The model may change in place what has to serve again.
        batch = devices.move(held.body.loaded.data, self._loop.device, copy=self._recompute)
        with held.buffers.in_use():
            held.flight = self._stage.forward(lambda: self._forward(batch), received)

    def _go_back(self, task: _core.Task, held: _Held) -> None:
        step, body = self._step, held.body
        if held.kept_input is not None:
            held.buffers = BufferCopies(self._slots)
            self._fly(held, task.batch.compute_seed, held.kept_input)
        with held.buffers.in_use():
            if self._stage.is_last and body.loaded.samples:
                step._body = body
                self._account(held.flight.result)
                step._body = None
            elif body.loaded.samples:
                received = Message.view(task.received)
                body.weight, body.through_backward = received.head["weight"], True
                held.flight.backward(received)
        answer = held.flight.answer()
        answer.head["weight"] = body.final_weight()
        self._loop.core.hand_on(answer.raw())
        engine = task.batch.engine
        step._submit(engine, body, Outgoing(held.buffers.current() if engine == 0 else {}))
        self._loop.gradients.clear()


def _forget(_: object) -> Any:
    return None


def evaluate(
    core: _core.Job,
    state: StagedState,
    stage: Stage,
    loader: Loader,
    fn: evaluation.Evaluator,
    *,
    gather: bool,
) -> dict[str, Any]:
    shares: dict[int, evaluation.Share] = {}
    with evaluation.evaluating(state.model):
        while (task := core.next_task()) is not None:
            if task.backward:
                core.hand_on(([], []))
                shares.pop(task.batch.engine).submit(core, streamed=False)
                continue
            share = shares[task.batch.engine] = evaluation.Share(gather)
            started = time.perf_counter()
            loaded = loader.load(Order.of(task.batch), core)
            share.loading_s = time.perf_counter() - started
            randomness.reseed(task.batch.compute_seed)
            batch = devices.move(loaded.data, stage.device)
            with BufferCopies(state.slots()).in_use():
                flight = stage.forward(lambda: fn(batch), Message.view(task.received))  # noqa: B023
            if stage.is_last:
                share.add(flight.result, loaded.samples)
            core.hand_on(flight.onward.raw())
    return evaluation.results_of(core)
