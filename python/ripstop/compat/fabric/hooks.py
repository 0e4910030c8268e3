"""What happens around epochs: the script's callbacks, validation and saving."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

import ripstop
from ripstop import session
from ripstop.compat.calls import call_method
from ripstop.compat.fabric import attributes, results
from ripstop.compat.fabric.steps import Steps

_GIVEN = ("model", "params")


@dataclass
class Hooks(ripstop.Callback):
    steps: Steps
    callbacks: list[Any]
    train_set: Any
    test_set: Any
    loading: dict[str, Any]
    validation_freq: int
    checkpoint_freq: int
    schedulers: list[attributes.CarriedScheduler]
    onnx: bool
    worker_logger_begins_and_ends: bool
    _epoch: int = 0
    _state: list[Any] | None = None  # Callbacks change only when they are called.

    _description = "worker_logger, user_callback or a function of the FabricModel"
    audited = False  # They may note the time of day, say.

    def on_train_begin(self, trainer: ripstop.Trainer) -> None:
        self._tell_worker_logger("on_train_begin")

    def on_epoch_begin(self, trainer: ripstop.Trainer, epoch: int) -> None:
        if not self.steps.model.training:  # A callback has evaluated it.
            self.steps.model.train()
        self._call("on_epoch_begin", epoch)

    def eval_fn(self, batch: Any) -> dict[str, Any]:
        return self.steps.validate(batch, self._epoch)

    def on_epoch_end(self, trainer: ripstop.Trainer, epoch: int) -> None:
        self._epoch = epoch
        if self.test_set is not None and _due(epoch, self.validation_freq):
            trainer.evaluate(self.test_set, **self.loading)
        saves = _due(epoch, self.checkpoint_freq)
        self._call("on_epoch_end", epoch, saves)
        if self.callbacks:
            self._warn_of_stray_schedulers()
        if saves:
            self._save(epoch + 1)

    def on_train_end(self, trainer: ripstop.Trainer) -> None:
        self._tell_worker_logger("on_train_end")
        self._save("final")

    def _save(self, epoch: int | str) -> None:
        model = self.steps.model
        with ripstop.once(f"save {epoch} {ripstop.digest(model)}") as mine:
            if mine:
                results.save(model, self.steps.optimizer, epoch)
            if mine and self.onnx and epoch == "final":
                collate = self.loading["collate_fn"] or default_collate
                results.save_onnx(model, collate([self.train_set[0]] * 2)[0])

    def _tell_worker_logger(self, method: str) -> None:
        is_worker = not session.current().worker.is_monitor
        if self.steps.logger is not None and self.worker_logger_begins_and_ends and is_worker:
            call_method(self.steps.logger.target, method)

    def _call(self, method: str, *arguments: Any) -> None:
        self._state = None
        for callback in self.callbacks:
            call_method(callback, method, *arguments)

    def _warn_of_stray_schedulers(self) -> None:
        carried = [item.scheduler for item in self.schedulers]
        carried += [item for c in self.callbacks for item in _schedulers_in(c).values()]
        for item in attributes.schedulers_of(self.steps.optimizer):
            if item.scheduler not in carried:
                warnings.warn(
                    f"a {type(item.scheduler).__name__} that was made during train() cannot be "
                    "carried, so a resume or a joiner would follow another schedule. Make it "
                    "before train(), or keep it in an attribute of the callback.",
                    stacklevel=1,
                )

    def state_dict(self) -> list[Any]:
        if self._state is None:
            model = self.steps.model
            self._state = [
                [
                    attributes.capture(callback, model, but=_GIVEN),
                    {
                        name: (type(item).__name__, attributes.capture(item, model))
                        for name, item in _schedulers_in(callback).items()
                    },
                ]
                for callback in self.callbacks
            ]
        return self._state

    def load_state_dict(self, state: list[Any]) -> None:
        self._state = None
        for callback, (plain, schedulers) in zip(self.callbacks, state, strict=False):
            attributes.restore(callback, plain)
            # One that the callback made in an epoch that this worker has missed.
            for name, (kind, saved) in schedulers.items():
                if getattr(callback, name, None) is None:
                    setattr(callback, name, attributes.blank_scheduler(kind, self.steps.optimizer))
                attributes.restore(getattr(callback, name), saved)


def _schedulers_in(callback: object) -> dict[str, LRScheduler]:
    items = getattr(callback, "__dict__", {}).items()
    return {name: value for name, value in items if isinstance(value, LRScheduler)}


def _due(epoch: int, frequency: int) -> bool:
    return frequency >= 1 and (epoch + 1) % frequency == 0
