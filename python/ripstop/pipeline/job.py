"""The Job behind a Trainer with several stages."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop import _core, data, devices, evaluation, randomness
from ripstop.errors import UsageError
from ripstop.job import Call, Job
from ripstop.loader import Loader
from ripstop.objective import Forward
from ripstop.pipeline import passes
from ripstop.pipeline.conference import Conference
from ripstop.pipeline.options import Wish
from ripstop.pipeline.state import StagedState
from ripstop.pipeline.survey import survey
from ripstop.source import Order
from ripstop.state import Stateful
from ripstop.step import Step

_USABLE_SHARE = 0.9  # Of a GPU's memory.


class SplitJob(Job):
    _carried: StagedState

    def __init__(
        self, wish: Wish, forward: Callable[[Any], Forward], *arguments: Any, **options: Any
    ) -> None:
        self._wish = wish
        self._forward = forward
        self._validation: Callable[[], object] | None = None
        super().__init__(*arguments, **options)

    def _carry(
        self, model: nn.Module, optimizers: Sequence[Optimizer], objects: Mapping[str, Stateful]
    ) -> StagedState:
        return StagedState(model, optimizers, objects)

    def _place_model(self) -> None:
        """Only a stage ever goes to the device."""
        state = self._carried
        if any(p.device.type not in ("cpu", "meta") for p in state.parameters().values()):
            raise UsageError(
                "a model that is to be split must be on the CPU, from where each worker moves its "
                "stage. Leave out .to() and .cuda()."
            )
        self.device = state.device = devices.choose()
        state.companions = self._companions

    def _devices(self) -> list[torch.device]:
        return [self.device]

    def _pipeline(self) -> _core.PipelineOptions:
        return self._wish.for_core()

    def expect_validation(
        self, dataset: Any, forward: Callable[[Any], object], loading: Mapping[str, Any]
    ) -> None:
        """For the next call, so that its split is tried on a validation batch too."""
        self._validation = None
        if dataset is not None:
            size = loading["batch_size"]
            source = data.source_for(dataset, size, loading["collate_fn"])
            first = Order(list(range(min(size, len(dataset)))), seed=0)
            self._validation = lambda: forward(source.load(first).data)

    def _run(self, call: Call) -> Generator[Step, None, None]:
        state, draws = self._carried, list[_core.Draw]()
        if (draw := call.draw) is not None:

            def noting_draw(epoch: int, seed: int) -> _core.Draw:
                draws[:] = [draw(epoch, seed)]
                return draws[0]

            call = replace(call, draw=noting_draw)
        state.surveyor = lambda: self._survey(call, draws[0] if draws else None)
        try:
            with closing(super()._run(call)) as steps:
                for step in steps:
                    assert state.stage is not None
                    state.narrow()
                    # Anew, since the stage and the parameters can change between steps.
                    step._conference = Conference(step._loop.core, state.stage, state.parameters())
                    yield step
        finally:
            state.surveyor = self._validation = None

    def _survey(self, call: Call, draw: _core.Draw | None) -> _core.Split:
        source, engines = call.loader.source, self._engines_in(0)
        if draw is not None:
            samples = draw.samples[: call.batch_size or draw.ends[0]]
        else:
            samples = [] if source.streamed else [*range(len(call.dataset))[: call.batch_size]]
        with randomness.preserved():
            batch = source.load(Order(samples, seed=0, shards=engines)).data

        def loss() -> Tensor:
            value = self._forward(devices.move(batch, torch.device("cpu"), copy=True)).loss
            assert isinstance(value, Tensor)
            return value

        capacity = None
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
            capacity = int(_USABLE_SHARE * total)
        state, goal = self._carried, self._wish.goal(engines, capacity)
        try:
            return survey(state.model, state.parameters(), loss, self._wish, goal, self._validation)
        except RuntimeError as error:
            error.add_note("To choose the cuts, the whole model ran on the CPU with one batch.")
            raise

    def compute_gradient(self, step: Step, account: Callable[[Forward], None]) -> None:
        """In place of the inner loop."""
        stage, how = self._carried.stage, self._wish.pipeline
        assert stage is not None
        at_once = how.schedule == "serial" or (stage.is_last and how.schedule == "1f1b")
        recompute = how.recompute and not at_once
        passes.GradientPass(step, self._carried, self._forward, account, recompute=recompute).run()

    def _evaluate(
        self, core: _core.Job, loader: Loader, fn: evaluation.Evaluator, *, gather: bool
    ) -> dict[str, Any]:
        state = self._carried
        if state.stage is not None:
            return passes.evaluate(core, state, state.stage, loader, fn, gather=gather)
        cpu = torch.device("cpu")
        return evaluation.evaluate(core, state.model, loader, fn, gather=gather, device=cpu)
