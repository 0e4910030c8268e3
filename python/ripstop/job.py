"""The user's own training loop."""

import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ripstop import _core, evaluation, randomness, session
from ripstop.errors import UsageError, whole_number
from ripstop.gradients import Gradients
from ripstop.loader import Loader
from ripstop.source import Collate, Source, length_of
from ripstop.state import CarriedState, Stateful
from ripstop.step import Loop, Step
from ripstop.tensors import RawSnapshot


def steps_per_epoch(
    dataset: Any, *, batch_size: int, engines: int = 8, drop_last: bool = False
) -> int:
    """The number of steps in one epoch, for building schedulers."""
    return _core.steps_per_epoch(
        length_of(dataset),
        whole_number("batch_size", batch_size, least=1),
        whole_number("engines", engines, least=1),
        bool(drop_last),
    )


class Job:
    """Trains `model` on however many workers there are, with the same result.

    Example:
        job = ripstop.Job(model, optimizer, engines=8)
        for step in job.steps(train_set, batch_size=32, epochs=2):
            for x, y in step:
                step.backward(F.cross_entropy(model(x), y))
            optimizer.step()

    Args:
        engines: Micro-batches per step. The global batch is `batch_size * engines`.
        state: Further objects to carry, each with `state_dict` and `load_state_dict`.
        seed: Of the sample order and of all randomness in the loop. The default is that of
            `ripstop.seed`, else that of `ripstop run --seed`.
        checkpoint_every: Steps between checkpoints, in place of one at each epoch's end.

    Attributes:
        device: Where the model and the batches are.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        engines: int = 8,
        state: Mapping[str, Stateful] | None = None,
        seed: int | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        for name, value, kind in (("model", model, nn.Module), ("optimizer", optimizer, Optimizer)):
            if not isinstance(value, kind):
                raise UsageError(
                    f"{name} must be a torch {kind.__name__}, but is a {type(value).__name__}."
                )
        self.device = torch.device("cpu")
        self._engines = whole_number("engines", engines, least=1)
        self._seed = randomness.script_seed()
        if seed is not None:
            self._seed = whole_number("seed", seed, least=0, below=randomness.SEED_LIMIT)
        self._checkpoint_every = 0
        if checkpoint_every is not None:
            self._checkpoint_every = whole_number("checkpoint_every", checkpoint_every, least=1)
        self._carried = CarriedState(model, optimizer, state or {})
        self._carried.capture()  # What cannot be carried is refused now, not at a checkpoint.
        self._carried.release()
        self._gradients = Gradients()
        self._step: Step | None = None
        # The text that goes on record when a call ends, and that of a call which was skipped.
        self._result: Callable[[], str] = str
        self._recorded_result = ""
        self._open_loop: Callable[[], Generator[Step, None, None] | None] = lambda: None
        self._bind(first_step=0, first_epoch=0)

    def _bind(self, *, first_step: int, first_epoch: int) -> None:
        self._session = session.current()
        worker = self._session.worker
        options = _core.JobOptions(
            engines=self._engines,
            seed=worker.seed if self._seed is None else self._seed,
            checkpoint_every=self._checkpoint_every,
            first_step=first_step,
            first_epoch=first_epoch,
        )
        self._core = _core.Job(worker, self._carried, options)
        self._session.apply_threads()

    def _begin_call(self) -> None:
        # In a notebook, a job goes on in a new run after an interrupt or an exception.
        if self._session is not session.current():
            self._bind(first_step=self._core.step_index(), first_epoch=self._core.epoch())

    @property
    def state(self) -> dict[Any, Any]:
        """A dict for the loop's own variables, which is carried like the weights."""
        return self._carried.variables

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int,
        epochs: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
    ) -> Generator[Step, None, None]:
        """The steps of `epochs` further epochs. A worker that joins or resumes gets only the rest.

        Args:
            dataset: Anything with `__len__` and `__getitem__`.
            batch_size: Samples per engine.
            drop_last: Leave out each epoch's last step if it is short.
            loader_workers: Processes per worker that load micro-batches ahead.
        """
        source = Source(dataset, batch_size, collate_fn)
        steps_per_epoch(dataset, batch_size=batch_size, engines=self._engines, drop_last=drop_last)
        loop = self._run(
            source,
            whole_number("epochs", epochs, least=0),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            loader=_loader(source, loader_workers),
        )
        self._close_loop()
        self._open_loop = weakref.ref(loop)
        return loop

    def _run(
        self, source: Source, epochs: int, *, shuffle: bool, drop_last: bool, loader: Loader
    ) -> Generator[Step, None, None]:
        self._begin_call()
        core = self._core
        loop = Loop(self._session, core, self._carried, self._gradients, loader)
        with self._session.training(self), closing(loader):
            core.begin_steps(source.options(fingerprint=True), epochs, shuffle, drop_last)
            self._recorded_result = core.result()
            try:
                while (plan := self._next_step()) is not None:
                    randomness.reseed(plan.before_seed)
                    self._step = Step(loop, plan)
                    yield self._step
            except GeneratorExit:
                # A `break` and an exception in the loop look the same from here.
                core.set_result(self._result())
                core.leave_steps()
                randomness.reseed(core.after_seed())
                raise
            randomness.reseed(core.after_seed())

    def _next_step(self) -> _core.Step | None:
        self._core.set_result(self._result())
        plan = self._core.next_step()
        self._carried.release()
        return plan

    def stop(self) -> None:
        """Ends the loop on every worker once this step is over. One worker's call is enough."""
        self._core.stop()

    def evaluate(
        self,
        dataset: Any,
        fn: evaluation.Evaluator,
        *,
        batch_size: int,
        collate_fn: Collate | None = None,
        gather: bool = False,
        loader_workers: int = 0,
    ) -> dict[str, Any]:
        """Shares the batches of `dataset` among the workers, which must all call this.

        It runs in eval mode without gradients, and restores modes, buffers and random state.

        Args:
            fn: Takes a batch and returns a dict. Each value is the batch's mean, or has a row for
                each sample.
            gather: Return the rows of all samples, in order, instead of means.

        Returns:
            A float for each name, in which each sample counts once; with `gather`, a tensor.
        """
        source = Source(dataset, batch_size, collate_fn)
        loader = _loader(source, loader_workers)
        self._begin_call()
        with self._session.passing(), closing(loader):
            options = source.options(fingerprint=not self._session.in_loop)
            self._core.begin_evaluation(options, bool(gather))
            return evaluation.evaluate(self._core, self._carried.model, loader, fn, gather=gather)

    # For the session

    def _close_loop(self) -> None:
        """A loop that was left by `break` stays open while a variable refers to it."""
        if (loop := self._open_loop()) is not None:
            loop.close()

    def _last_good_state(self) -> RawSnapshot | None:
        return self._carried.capture() if self._step and self._step._rewind() else None


def _loader(source: Source, processes: int) -> Loader:
    return Loader(source, whole_number("loader_workers", processes, least=0))
