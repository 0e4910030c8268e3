"""The short way to train."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ripstop import data, huggingface, monitor_process, session
from ripstop.callback import Callback
from ripstop.errors import StepVoided, UsageError, one_of, whole_number
from ripstop.evaluation import Weighted
from ripstop.hindrances import Meddling
from ripstop.history import Best, History
from ripstop.job import Engines, Job
from ripstop.metrics import Goal, Metric, MetricFunction, Metrics, Mode
from ripstop.monitor import Monitor
from ripstop.objective import Forward, LossFunction, Objective, WeightFunction
from ripstop.pipeline.job import SplitJob
from ripstop.pipeline.options import Pipeline, Wish
from ripstop.precision import Precision, PrecisionName
from ripstop.schedule import Schedule
from ripstop.source import Collate
from ripstop.state import Stateful
from ripstop.step import Step
from ripstop.stock_callbacks import AveragedWeights, EarlyStopping
from ripstop.update import Update

T = TypeVar("T")
StepResult = Tensor | float | Mapping[str, Any] | None


class Trainer:
    """A `Job` with the usual loop around it.

    Batches are `(x, y)` for `loss_fn(model(x), y)`, or mappings for `model(**batch).loss`. With a
    `loss_fn`, a mapping's "labels" go to that instead of to the model.

    Args:
        model, optimizer, engines, state, seed, checkpoint_every, exact: As for `Job`.
        scheduler: One or a list, stepped after each `scheduler_interval`. ReduceLROnPlateau is
            stepped after each validation, with the loss, or in its "max" mode with the accuracy.
        clip_norm: The limit for the norm of the whole batch's gradient, for each optimizer.
        precision: "bf16" or "fp16" runs forward passes under autocast; "fp16" also scales the loss.
        monitors: `Monitor`s, which see each step once.
        weight_fn: Gives a micro-batch's weight. The default is the number of class targets that
            count in the loss, else the number of samples.
        step_fn: `step_fn(batch, step)` replaces the forward pass. It returns the loss, or a dict of
            means to record, with perhaps a "loss", and "outputs" and "targets" for the metrics. It
            may call `step.backward` itself instead of returning a loss.
        eval_fn: `eval_fn(batch)` does the same in a validation.
        metrics: By name, each a `Metric` or a function of (outputs, targets).
        keep_best: The validation metric by which to keep a copy of the best model, in `best` and
            in the run folder's best.safetensors.
        keep_best_mode: The default is "min" for a name that ends in "loss", else "max".
        fused: SGD, Adam and AdamW are applied by the core, which leaves `.grad` None. False always
            calls `optimizer.step`, so that callbacks can read the gradient.
        stages: Splits the model into so many parts, of which each worker holds one during `fit`.
        split_at: The modules at which the stages after the first begin. By default the cuts are
            balanced by measurement.
        pipeline: A `Pipeline`, for the schedule, the balance and recomputation.

    Attributes:
        model, optimizer, scheduler: As given.
        job: The `Job`, for `job.state` and `job.evaluate`.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFunction | None = None,
        *,
        engines: Engines = 8,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        clip_norm: float | None = None,
        precision: PrecisionName = "fp32",
        callbacks: Iterable[Callback] = (),
        monitors: Iterable[Monitor] = (),
        weight_fn: WeightFunction | None = None,
        step_fn: Callable[[Any, Step], StepResult] | None = None,
        eval_fn: Callable[[Any], StepResult] | None = None,
        metrics: Mapping[str, Metric | MetricFunction] | None = None,
        keep_best: str | None = "loss",
        keep_best_mode: Mode | None = None,
        state: Mapping[str, Stateful] | None = None,
        seed: int | None = None,
        checkpoint_every: int | None = None,
        exact: bool = True,
        fused: bool = True,
        stages: int | None = None,
        split_at: Sequence[str] | None = None,
        pipeline: Pipeline | None = None,
    ) -> None:
        wish = Wish.of(model, stages, split_at, pipeline)
        if isinstance(model, list | tuple) and step_fn is None:
            raise UsageError("a list of models needs a step_fn that says how they work together.")
        self.model: Any = model
        self.optimizer: Any = optimizer
        self.scheduler: Any = scheduler
        self._schedule = Schedule(scheduler, scheduler_interval)
        self._precision = Precision(precision)
        self._meddling = Meddling()
        self._step_fn = step_fn
        self._eval_fn = eval_fn
        self._objective = Objective(model, loss_fn, weight_fn)
        self._metrics = Metrics(self._objective, metrics or {})
        if eval_fn is None:
            one_of("keep_best", keep_best, (*sorted(self._metrics.names()), None))
        self._best_by = None if keep_best is None else Goal("keep_best", keep_best, keep_best_mode)
        self._history = history = History()
        self._callbacks = _all_of("callbacks", callbacks, Callback)
        self._monitors = _all_of("monitors", monitors, Monitor)
        if wish is not None:
            self._check_split()
        self.job: Job = (Job if wish is None else partial(SplitJob, wish, self._forward))(
            model,
            optimizer,
            engines=engines,
            state={**(state or {}), **self._own_state()},
            seed=seed,
            checkpoint_every=checkpoint_every,
            exact=exact,
        )
        self._precision.use_device(self.job.device.type)
        self.job._companions += [loss_fn] if isinstance(loss_fn, nn.Module) else []
        self.job._result = lambda: history.text
        self._update = Update(
            self.job._carried.optimizers,
            clip_norm,
            self._precision,
            meddling=self._meddling,
            fuse=bool(fused),
            split=wish is not None,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_monitors": []}  # They stay with the caller of `fit(workers=)`.

    def _check_split(self) -> None:
        if self._step_fn is not None:
            raise UsageError(
                "a split model takes no step_fn. Compute the loss in loss_fn or in its forward."
            )
        if any(isinstance(callback, AveragedWeights) for callback in self._callbacks):
            raise UsageError("AveragedWeights needs the whole model on each worker. Use stages=1.")

    def _own_state(self) -> dict[str, Any]:
        carried: dict[str, Any] = {
            "trainer.history": self._history,
            "trainer.precision": self._precision,
            "trainer.meddling": self._meddling,
        }
        carried |= {f"trainer.scheduler.{i}": s for i, s in enumerate(self._schedule.schedulers)}
        for index, callback in enumerate(self._callbacks):
            if hasattr(callback, "state_dict"):
                carried[f"trainer.callback.{index}"] = callback
        return carried

    @property
    def history(self) -> list[dict[str, float]]:
        """What the latest `fit` returns, or has so far."""
        return self._history.rows()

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
        batch_size: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        eval_every: int | None = None,
        eval_batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
        workers: int | None = None,
    ) -> list[dict[str, float]]:
        """Trains further, and validates after each epoch and at the end.

        Args:
            eval_every: Steps between validations, in place of one after each epoch.
            eval_batch_size: The default is `batch_size`, or 8 beside a `batch_sampler`.
            workers: Starts this many workers from a plain script or a notebook. Under
                `ripstop run`, those that exist are used.
            Others: As for `Job.steps`.

        Returns:
            A dict for each epoch and each validation: its "epoch", its last "step", the means of
            "loss" and the metrics since the one before, and a validation's as "val_loss" and so on.
        """
        loading: dict[str, Any] = {"collate_fn": collate_fn, "loader_workers": loader_workers}
        training: dict[str, Any] = loading | {
            "batch_size": batch_size,
            "epochs": epochs,
            "max_steps": max_steps,
            "shuffle": shuffle,
            "drop_last": drop_last,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
        }
        steps = self.job.steps(train_set, **training)
        size = (batch_size or 8) if eval_batch_size is None else eval_batch_size
        loading["batch_size"] = whole_number("eval_batch_size", size, least=1)
        self._check_validation(val_set, eval_every, loading)
        if workers is not None and not session.has_peers():
            from ripstop import driver

            arguments = {"train_set": train_set, "val_set": val_set, "eval_every": eval_every}
            driver.fit(self, workers, arguments | training | {"eval_batch_size": size})
            return self.history

        if isinstance(self.job, SplitJob):
            self.job.expect_validation(val_set, self._validation_forward, loading)
        self._history.clear()
        self._update.begin_call()
        for model in self.model if isinstance(self.model, list | tuple) else [self.model]:
            _enter_training_mode(model)
        for callback in self._callbacks:
            callback.on_train_begin(self)
        monitoring = monitor_process.for_next_call(self._monitors)
        monitoring.wait_for_workers()
        with closing(iter(steps)) as loop:
            try:
                for step in loop:
                    monitoring.tend()
                    with suppress(StepVoided):
                        self._train(step)
                        due = (step.index + 1) % eval_every == 0 if eval_every else step.ends_epoch
                        validates = val_set is not None and (due or step.is_last)
                        self._review(step, self.evaluate(val_set, **loading) if validates else {})
            except BaseException as error:
                monitoring.abandon()
                if self.job._session is not None:
                    self.job._session.note_exception(error)
                raise
        self._history.text = self.job._recorded_result or self._history.text
        self._export_best()
        for callback in self._callbacks:
            callback.on_train_end(self)
        monitoring.finish(self.job._where().step)
        return self.history

    def _check_validation(self, val_set: Any, every: int | None, loading: dict[str, Any]) -> None:
        """Refuses now what would otherwise fail, or do nothing, after an epoch of training."""
        if every is not None:
            whole_number("eval_every", every, least=1)
        if val_set is not None:
            source = data.source_for(val_set, loading["batch_size"], loading["collate_fn"])
            if source.streamed and isinstance(self.job, SplitJob):
                raise UsageError("a split model's val_set cannot be a stream. Use an indexed one.")
            if self._step_fn and not (self._eval_fn or self._objective.has_loss()):
                raise UsageError("with a step_fn, a val_set needs an eval_fn or a loss_fn.")
            return
        followers = [
            *self._schedule.on_plateau,
            *(c for c in self._callbacks if isinstance(c, EarlyStopping)),
        ]
        if followers or every is not None:
            user = type(followers[0]).__name__ if followers else "eval_every"
            raise UsageError(f"{user} needs a validation. Give fit a val_set.")

    def _train(self, step: Step) -> None:
        for callback in self._callbacks if step.begins_epoch else ():
            callback.on_epoch_begin(self, step.epoch)
        self._update.prepare(step)
        step._one_backward = self._step_fn is None and step._conference is None
        self._compute_gradient(step)
        step._one_backward = False
        self._history.add_step(step)
        self._update.apply(step, lambda: self._compute_gradient(step))
        self._schedule.after("step")
        for callback in self._callbacks:
            callback.on_step_end(self, step)

    def _compute_gradient(self, step: Step) -> float:
        if isinstance(self.job, SplitJob):
            self.job.compute_gradient(step, partial(self._account, step))
            return step.loss
        for batch in step:
            if self._step_fn is None:
                result = self._forward(batch)
            else:
                with self._precision.autocast():
                    result = self._objective.custom("step_fn", batch, self._step_fn(batch, step))
            self._account(step, result)
        return step.loss

    def _forward(self, batch: Any) -> Forward:
        with self._precision.autocast():
            return self._objective.forward(batch)

    def _account(self, step: Step, result: Forward) -> None:
        if isinstance(result.loss, Tensor):
            step.backward(result.loss, weight=result.weight)
        elif result.loss is not None and not step._has_loss():
            step.record_loss(result.loss, weight=result.weight)
        values = self._metrics.of_batch(result).items()
        step.record(**{n: v.mean if isinstance(v, Weighted) else v for n, v in values})

    def _validation_forward(self, batch: Any) -> Forward:
        with self._precision.autocast():
            if self._eval_fn is None:
                return self._objective.forward(batch)
            return self._objective.custom("eval_fn", batch, self._eval_fn(batch))

    def evaluate(
        self,
        dataset: Any,
        *,
        batch_size: int,
        collate_fn: Collate | None = None,
        loader_workers: int = 0,
    ) -> dict[str, float]:
        """Runs a validation now, and returns its loss and metrics. Every worker must call it."""
        results = self.job.evaluate(
            dataset,
            lambda b: self._metrics.for_validation(self._validation_forward(b)),
            batch_size=batch_size,
            collate_fn=collate_fn,
            loader_workers=loader_workers,
        )
        whole_set = self._metrics.of_gathered(results)
        if whole_set and self.job._core is not None:
            self.job._core.log_evaluation([(name, value, 1) for name, value in whole_set.items()])
        return results | whole_set

    def _review(self, step: Step, validation: dict[str, float]) -> None:
        if validation or step.ends_epoch or step.is_last:
            self._history.add_row(step, validation)
        if step.ends_epoch:
            self._schedule.after("epoch")
        if validation:
            self._schedule.after_validation(validation)
            self._keep_if_best(step, validation)
            for callback in self._callbacks:
                callback.on_eval_end(self, dict(validation))
        for callback in self._callbacks if step.ends_epoch else ():
            callback.on_epoch_end(self, step.epoch)

    def _keep_if_best(self, step: Step, validation: dict[str, float]) -> None:
        if self._best_by is None:
            return
        value = self._best_by.value_in(validation)
        if self._best_by.beats(value, self.best.value if self.best else None):
            tensors = self.job._carried.weights()
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            self._history.best = Best(step.epoch, step.index, value, weights)
            if step._conference is None:  # A stage has only its part until `fit` ends.
                self._export_best()

    def _export_best(self) -> None:
        if self.best is not None:
            session.current().export("best", self.best.state_dict)


def _enter_training_mode(model: nn.Module) -> None:
    """Parts that the user has put into eval mode stay so. `from_pretrained` does that unasked."""
    pretrained = huggingface.pretrained_in(model)
    if not model.training:
        model.train()
    elif pretrained is not None and not pretrained.training:
        pretrained.train(any(parameter.requires_grad for parameter in pretrained.parameters()))


def _all_of(name: str, given: Iterable[T], kind: type[T]) -> list[T]:
    items = list(given)
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise UsageError(f"{name}[{index}] is no ripstop.{kind.__name__}, but {item!r}.")
    return items
