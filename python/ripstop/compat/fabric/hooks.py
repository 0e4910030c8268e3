"""What happens around epochs: the script's callbacks, validation and saving."""

from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler
from torch.utils.data import default_collate

import ripstop
from ripstop.compat.fabric import attributes, results
from ripstop.compat.fabric.loggers import call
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
    onnx: bool
    worker_logger_begins_and_ends: bool
    _epoch: int = 0
    _state: list[Any] | None = None  # Callbacks change only when they are called.

    audited = False  # They may note the time of day, say.

    def on_train_begin(self, trainer: ripstop.Trainer) -> None:
        self._tell_worker_logger("on_train_begin")

    def on_epoch_begin(self, trainer: ripstop.Trainer, epoch: int) -> None:
        self._call("on_epoch_begin", epoch)

    def eval_fn(self, batch: Any) -> dict[str, Any]:
        return self.steps.validate(batch, self._epoch)

    def on_epoch_end(self, trainer: ripstop.Trainer, epoch: int) -> None:
        self._epoch = epoch
        if self.test_set is not None and _due(epoch, self.validation_freq):
            trainer.evaluate(self.test_set, **self.loading)
        saves = _due(epoch, self.checkpoint_freq)
        self._call("on_epoch_end", epoch, saves)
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
        if self.steps.logger is not None and self.worker_logger_begins_and_ends:
            call(self.steps.logger.target, method)

    def _call(self, method: str, *arguments: Any) -> None:
        self._state = None
        for callback in self.callbacks:
            call(callback, method, *arguments)

    def state_dict(self) -> list[Any]:
        if self._state is None:
            self._state = [
                [attributes.capture(callback, but=_GIVEN), _schedulers_in(callback)]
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
                    scheduler = object.__new__(getattr(lr_scheduler, kind))
                    scheduler.optimizer = self.steps.optimizer
                    setattr(callback, name, scheduler)
                attributes.restore(getattr(callback, name), saved)


def _schedulers_in(callback: object) -> dict[str, Any]:
    return {
        name: (type(value).__name__, attributes.capture(value))
        for name, value in getattr(callback, "__dict__", {}).items()
        if isinstance(value, lr_scheduler.LRScheduler)
        and type(value).__module__ == lr_scheduler.__name__
    }


def _due(epoch: int, frequency: int) -> bool:
    return frequency >= 1 and (epoch + 1) % frequency == 0
