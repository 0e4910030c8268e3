"""The short way to train."""

import inspect
import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ripstop import gradients
from ripstop.callback import Callback
from ripstop.errors import UsageError
from ripstop.history import Best, History
from ripstop.job import Job
from ripstop.objective import LossFunction, Objective, WeightFunction
from ripstop.source import Collate, length_of
from ripstop.state import Stateful
from ripstop.step import Step
from ripstop.weights import tensors_of


class Trainer:
    """A `Job` with the usual loop around it.

    Batches are `(x, y)` for `loss_fn(model(x), y)`, or mappings for `model(**batch).loss`. With a
    `loss_fn`, a mapping's "labels" go to that instead of to the model.

    Args:
        engines, state, seed, checkpoint_every: As for `Job`.
        scheduler: Stepped after each `scheduler_interval`. ReduceLROnPlateau is stepped after each
            validation, with the loss, or in its "max" mode with the accuracy.
        clip_norm: The limit for the norm of the whole batch's gradient.
        weight_fn: Gives a micro-batch's weight. The default is the number of class targets that
            count in the loss, else the number of samples.
        keep_best: The validation metric by which to keep a copy of the best model, in `best` and
            in the run folder's best.safetensors.

    Attributes:
        model, optimizer, scheduler: As given.
        job: The `Job`, for `job.state` and `job.evaluate`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: LossFunction | None = None,
        *,
        engines: int = 8,
        scheduler: LRScheduler | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        clip_norm: float | None = None,
        callbacks: Iterable[Callback] = (),
        weight_fn: WeightFunction | None = None,
        keep_best: Literal["loss", "accuracy"] | None = "loss",
        state: Mapping[str, Stateful] | None = None,
        seed: int | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        _check_choice("scheduler_interval", scheduler_interval, ("step", "epoch"))
        _check_choice("keep_best", keep_best, ("loss", "accuracy", None))
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise UsageError(f"clip_norm must be a number above 0, but is {clip_norm!r}.")
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._scheduler_interval = scheduler_interval
        self._clip_norm = clip_norm
        self._keep_best = keep_best
        self._objective = Objective(model, loss_fn, weight_fn)
        self._history = History()
        self._callbacks = list(callbacks)

        carried: dict[str, Stateful] = {"trainer.history": self._history}
        if scheduler is not None:
            carried["trainer.scheduler"] = scheduler
        for index, callback in enumerate(self._callbacks):
            if not isinstance(callback, Callback):
                raise UsageError(f"callbacks[{index}] is no ripstop.Callback, but {callback!r}.")
            if hasattr(callback, "state_dict"):
                carried[f"trainer.callback.{index}"] = callback  # type: ignore[assignment]
        self.job = Job(
            model,
            optimizer,
            engines=engines,
            state={**(state or {}), **carried},
            seed=seed,
            checkpoint_every=checkpoint_every,
        )
        history = self._history
        self.job._result = lambda: history.text
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is inspect.Parameter.empty

    @property
    def history(self) -> list[dict[str, float]]:
        """What the latest `fit` returns, or has so far."""
        return self._history.epochs()

    @property
    def best(self) -> Best | None:
        """The best model so far, with its `epoch`, `step`, `value` and `state_dict`."""
        return self._history.best

    def stop(self) -> None:
        """Ends `fit` on every worker once this step is over."""
        self.job.stop()

    def fit(
        self,
        train_set: Any,
        val_set: Any = None,
        *,
        batch_size: int,
        epochs: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
    ) -> list[dict[str, float]]:
        """Trains for `epochs` further epochs, and validates after each. Options are as for `steps`.

        Returns:
            A dict for each epoch, with its "epoch", its last "step", its mean "loss", and after a
            validation "val_loss" and, for class targets, "val_accuracy".
        """
        if val_set is not None:
            length_of(val_set)
        elif isinstance(self.scheduler, ReduceLROnPlateau):
            raise UsageError("ReduceLROnPlateau follows the validation. Give fit a val_set.")
        loading: dict[str, Any] = {
            "batch_size": batch_size,
            "collate_fn": collate_fn,
            "loader_workers": loader_workers,
        }
        steps = self.job.steps(
            train_set, epochs=epochs, shuffle=shuffle, drop_last=drop_last, **loading
        )
        self._history.clear()
        if not self.model.training:  # Otherwise parts that the user put into eval mode stay so.
            self.model.train()
        with closing(steps):
            try:
                for step in steps:
                    self._train(step)
                    if step.ends_epoch:
                        self._end_epoch(step, self._validate(val_set, loading))
            except BaseException as error:
                self.job._session.note_exception(error)
                raise
        self._history.text = self.job._recorded_result or self._history.text
        self._export_best()
        for callback in self._callbacks:
            callback.on_train_end(self)
        return self.history

    def _train(self, step: Step) -> None:
        self._compute_gradient(step)
        self._history.add_step(step)
        if self._needs_closure:
            self._step_with_closure(step)
        else:
            self.optimizer.step()
        self._step_scheduler("step")
        for callback in self._callbacks:
            callback.on_step_end(self, step)

    def _compute_gradient(self, step: Step) -> None:
        for batch in step:
            result = self._objective.forward(batch)
            step.backward(result.loss, weight=result.weight)
        if self._clip_norm is not None:
            trained = [p for group in self.optimizer.param_groups for p in group["params"]]
            gradients.clip_norm(trained, self._clip_norm)

    def _step_with_closure(self, step: Step) -> None:
        calls = 0

        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            if calls > 1:  # The first gradient is there already.
                self._compute_gradient(step)
            return torch.tensor(step.loss, dtype=torch.float64)

        self.optimizer.step(closure)  # type: ignore[arg-type]

    def _step_scheduler(self, interval: str) -> None:
        if self.scheduler is None or isinstance(self.scheduler, ReduceLROnPlateau):
            return
        if interval == self._scheduler_interval:
            self.scheduler.step()

    def _validate(self, val_set: Any, loading: dict[str, Any]) -> dict[str, float]:
        if val_set is None:
            return {}
        return self.job.evaluate(val_set, self._objective.validate, **loading)

    def _end_epoch(self, step: Step, validation: dict[str, float]) -> None:
        self._history.end_epoch(step, validation)
        self._step_scheduler("epoch")
        if validation:
            if isinstance(self.scheduler, ReduceLROnPlateau):
                name = "loss" if self.scheduler.mode == "min" else "accuracy"
                self.scheduler.step(_metric(validation, name, "ReduceLROnPlateau"))
            self._keep_if_best(step, validation)
            for callback in self._callbacks:
                callback.on_eval_end(self, dict(validation))
        for callback in self._callbacks:
            callback.on_epoch_end(self, step.epoch)

    def _keep_if_best(self, step: Step, validation: dict[str, float]) -> None:
        if self._keep_best is None:
            return
        value = _metric(validation, self._keep_best, "keep_best")
        sign = 1 if self._keep_best == "loss" else -1
        if sign * value < (sign * self.best.value if self.best else math.inf):
            weights = {n: t.clone() for n, t in tensors_of(self.model.state_dict()).items()}
            self._history.best = Best(step.epoch, step.index, value, weights)
            self._export_best()

    def _export_best(self) -> None:
        if self.best is not None:
            self.job._session.export("best", self.best.state_dict)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {choices}, but is {value!r}.")


def _metric(validation: dict[str, float], name: str, user: str) -> float:
    if name not in validation:
        raise UsageError(f"{user} needs the validation's {name}, which takes class targets.")
    return validation[name]
