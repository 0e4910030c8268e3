"""The user's own training loop."""

import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from ripstop import _core, data, devices, evaluation, randomness, session
from ripstop.errors import UsageError, whole_number
from ripstop.gradients import Gradients
from ripstop.loader import Loader
from ripstop.overlap import Overlap
from ripstop.source import Collate
from ripstop.state import CarriedState, Stateful
from ripstop.step import Loop, Step
from ripstop.tensors import RawSnapshot

T = TypeVar("T")
Engines = int | Callable[[int], int]


@dataclass(frozen=True)
class Steps:
    """What `Job.steps` returns. It holds no iterator, so a `break` ends the call at once."""

    _begin: Callable[[], Generator[Step, None, None]]

    def __iter__(self) -> Generator[Step, None, None]:
        return self._begin()


@dataclass(frozen=True)
class Call:
    dataset: Any
    loader: Loader
    batch_size: int | None
    """None with a batch sampler."""
    epochs: int
    max_steps: int
    shuffle: bool
    drop_last: bool
    draw: Callable[[int, int], _core.Draw] | None


class Job:
    """Trains `model` on however many workers there are, with the same result.

    Example:
        job = ripstop.Job(model, optimizer, engines=8)
        for step in job.steps(train_set, batch_size=32, epochs=2):
            for x, y in step:
                step.backward(F.cross_entropy(model(x), y))
            optimizer.step()

    Args:
        model, optimizer: One each, or lists.
        engines: Micro-batches per step, or a pure function that gives them for an epoch. The global
            batch is `batch_size * engines`.
        state: Further objects to carry, each with `state_dict` and `load_state_dict`.
        seed: Of the sample order and of all randomness in the loop. The default is that of
            `ripstop.seed`, else that of `ripstop run --seed`.
        checkpoint_every: Steps between checkpoints, in place of one at each epoch's end.
        exact: False gives up equal bits, for the fastest kernels, the back end's own all-reduce
            between GPUs, and hosts that differ in PyTorch build or hardware.

    Attributes:
        device: Where the model and the batches are.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        engines: Engines = 8,
        state: Mapping[str, Stateful] | None = None,
        seed: int | None = None,
        checkpoint_every: int | None = None,
        exact: bool = True,
    ) -> None:
        models = listed("model", model, nn.Module)
        self._exact = bool(exact)
        self._engines = engines if callable(engines) else whole_number("engines", engines, least=1)
        self._seed = randomness.script_seed()
        if seed is not None:
            self._seed = whole_number("seed", seed, least=0, below=randomness.SEED_LIMIT)
        self._checkpoint_every = 0
        if checkpoint_every is not None:
            self._checkpoint_every = whole_number("checkpoint_every", checkpoint_every, least=1)
        self._carried = self._carry(
            model if isinstance(model, nn.Module) else nn.ModuleList(models),
            listed("optimizer", optimizer, Optimizer),
            state or {},
        )
        # Modules that go wherever the model does.
        self._companions = [item for item in (state or {}).values() if isinstance(item, nn.Module)]
        self._place_model()
        self._carried.capture()  # What cannot be carried is refused now, not at a checkpoint.
        self._carried.release()
        # The text that goes on record when a call ends, and that of a call which was skipped.
        self._result: Callable[[], str] = str
        self._recorded_result = ""
        self._last_stream: object = None
        self._start_from(_core.Place(0, 0, 0, ""))

    # A split model's Job overrides the next five.

    def _carry(
        self, model: nn.Module, optimizers: Sequence[Optimizer], objects: Mapping[str, Stateful]
    ) -> CarriedState:
        return CarriedState(model, optimizers, objects)

    def _devices(self) -> list[torch.device]:
        return [parameter.device for parameter in self._carried.parameters().values()]

    def _pipeline(self) -> _core.PipelineOptions:
        return _core.PipelineOptions()

    def _evaluate(
        self, core: _core.Job, loader: Loader, fn: evaluation.Evaluator, *, gather: bool
    ) -> dict[str, Any]:
        model = self._carried.model
        return evaluation.evaluate(core, model, loader, fn, gather=gather, device=self.device)

    def _place_model(self) -> None:
        self.device = devices.place(self._carried.model, self._carried.optimizers, self._companions)

    def _start_from(self, place: _core.Place) -> None:
        """Leaves the present run, if any. The next call joins one, and goes on from `place`."""
        self._place = place
        self._core: _core.Job | None = None
        self._session: session.Session | None = None
        self._gradients = Gradients()
        self._step: Step | None = None
        self._open_loop: Callable[[], Generator[Step, None, None] | None] = lambda: None

    def _where(self) -> _core.Place:
        return self._core.place() if self._core else self._place

    def __getstate__(self) -> tuple[dict[str, Any], tuple[int, int, int, str]]:
        own = {"_place", "_core", "_session", "_gradients", "_step", "_open_loop"}
        at = self._where()
        attributes = {name: value for name, value in vars(self).items() if name not in own}
        return attributes, (at.step, at.epoch, at.step_in_epoch, at.shards)

    def __setstate__(self, state: tuple[dict[str, Any], tuple[int, int, int, str]]) -> None:
        vars(self).update(state[0])
        self._start_from(_core.Place(*state[1]))

    def _engines_in(self, epoch: int) -> int:
        if not callable(self._engines):
            return self._engines
        return whole_number(f"engines({epoch})", self._engines(epoch), least=1)

    def _begin_call(self) -> tuple[session.Session, _core.Job]:
        # In a notebook, a job goes on in a new run after an interrupt or an exception.
        current = session.current()
        if self._core is None or self._session is not current:
            self._place_model()  # It may have come from another process.
            options = _core.JobOptions(
                engines=self._engines_in(0),
                seed=current.worker.seed if self._seed is None else self._seed,
                checkpoint_every=self._checkpoint_every,
                place=self._where(),
                device=str(self.device),
                exact=self._exact,
                pipeline=self._pipeline(),
            )
            if callable(self._engines):  # Any number of workers may come to share the cores.
                current.worker.threads_for(_core.MAX_WORKERS)
            self._session, self._core = current, _core.Job(current.worker, self._carried, options)
        current.state_environment(devices.configure(self._devices(), exact=self._exact))
        current.apply_threads()  # Already for the samples that the call's fingerprint loads.
        return current, self._core

    @property
    def state(self) -> dict[Any, Any]:
        """A dict for the loop's own variables, which is carried like the weights."""
        return self._carried.variables

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
    ) -> Steps:
        """The steps of further training. A worker that joins or resumes gets only the rest.

        Args:
            dataset: Anything with `__len__` and `__getitem__`, a `Stream`, or a streaming Hugging
                Face data set.
            batch_size: Samples per engine.
            epochs, max_steps: The call ends after either many. With neither, it takes one epoch.
            drop_last: Leave out each epoch's last step if it is short; in a stream, each shard's
                last micro-batch.
            sampler: Gives each epoch's indices, in place of `shuffle`.
            batch_sampler: Gives each micro-batch's indices, in place of `batch_size` too.
            loader_workers: Processes per worker that load micro-batches ahead.
        """
        size = data.batch_size_with(batch_size, sampler, batch_sampler)
        source = data.source_for(
            dataset, size, collate_fn, shuffle=bool(shuffle), drop_last=bool(drop_last)
        )
        order, draw = sampler if batch_sampler is None else batch_sampler, None
        if order is not None:
            if source.streamed:
                raise UsageError("a stream has no indices for a sampler. Order it in its source.")
            draw = data.drawing(order, batched=batch_sampler is not None)
        call = Call(
            dataset,
            Loader(source, loader_workers),
            batch_size=batch_size,
            epochs=_limit("epochs", 1 if epochs is None and max_steps is None else epochs),
            max_steps=_limit("max_steps", max_steps),
            shuffle=bool(shuffle) and draw is None,
            drop_last=bool(drop_last),
            draw=draw,
        )

        def begin() -> Generator[Step, None, None]:
            self._close_loop()
            loop = self._run(call)
            self._open_loop = weakref.ref(loop)
            return loop

        return Steps(begin)

    def _options_for(self, call: Call) -> _core.StepsOptions:
        source = call.loader.source
        continues = call.dataset is self._last_stream
        self._last_stream = call.dataset if source.streamed else None
        return _core.StepsOptions(
            data=source.options(self._engines_in(0), fingerprint=True),
            epochs=call.epochs,
            shuffle=call.shuffle,
            drop_last=call.drop_last,
            max_steps=call.max_steps,
            continues_stream=continues,
            engines=self._engines_in if callable(self._engines) else None,
            draw=call.draw,
        )

    def _run(self, call: Call) -> Generator[Step, None, None]:
        current, core = self._begin_call()
        loop = Loop(
            current,
            core,
            self._carried,
            self._gradients,
            Overlap(),
            call.loader,
            self.device,
            self._exact,
        )
        if session.under_agent():  # Any other process may have more to do than train.
            _core.keep_freed_memory()
        with current.training(self), closing(call.loader), _compiling_by_shape():
            core.begin_steps(self._options_for(call))
            current.apply_threads()  # The job's may not be this host's own choice.
            self._recorded_result = core.result()
            try:
                while (plan := self._next_step(core)) is not None:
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

    def _next_step(self, core: _core.Job) -> _core.Step | None:
        core.set_result(self._result())
        plan = core.next_step()
        if plan is None:  # The call may have ended while this worker was cut off.
            self._recorded_result = self._recorded_result or core.result()
        self._carried.release()
        return plan

    def stop(self) -> None:
        """Ends the loop on every worker once this step is over. One worker's call is enough."""
        if self._core is not None:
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
            dataset: As for `steps`. A stream is read to its end, and gathered shard by shard.
            fn: Takes a batch and returns a dict. Each value is the batch's mean, or has a row for
                each sample.
            gather: Return the rows of all samples, in order, instead of means.

        Returns:
            A float for each name, in which each sample counts once; with `gather`, a tensor.
        """
        loader = Loader(data.source_for(dataset, batch_size, collate_fn), loader_workers)
        current, core = self._begin_call()
        with current.passing(), closing(loader), _compiling_by_shape():
            options = loader.source.options(self._engines_in(0), fingerprint=not current.in_loop)
            core.begin_evaluation(options, bool(gather))
            current.apply_threads()
            return self._evaluate(core, loader, fn, gather=gather)

    # For the session

    def _close_loop(self) -> None:
        """A loop that was left by `break` stays open while a variable refers to its iterator."""
        if (loop := self._open_loop()) is not None:
            loop.close()

    def _last_good_state(self) -> RawSnapshot | None:
        good = (
            self._step is not None and self._step._rewind() and not self._carried.spoilt_parameter()
        )
        return self._carried.capture() if good else None


def listed(name: str, given: T | Sequence[T], kind: type[T]) -> list[T]:
    """An argument that may be one object or a list of them."""
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for item in items or [given]:
        if not isinstance(item, kind):
            raise UsageError(
                f"{name} must be a torch {kind.__name__} or a list of them, but is a "
                f"{type(item).__name__}."
            )
    return items


def _limit(name: str, value: int | None) -> int:
    return _core.NO_LIMIT if value is None else whole_number(name, value, least=0, below=2**63)


def _compiling_by_shape() -> AbstractContextManager[object]:
    """By default torch.compile picks its kernels by the shapes that this worker has seen so far."""
    from torch._dynamo import config

    limit = max(64, config.recompile_limit)
    settings: AbstractContextManager[object] = config.patch(
        automatic_dynamic_shapes=False, recompile_limit=limit
    )
    return settings
