"""Horovod's callbacks for `model.fit`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import keras
import numpy as np

from ripstop.compat.horovod.common.basics import ProcessSet, global_process_set, rank, size
from ripstop.compat.horovod.common.objects import allgather_object
from ripstop.compat.horovod.tensorflow.collectives import on_host
from ripstop.compat.horovod.tensorflow.functions import broadcast_variables
from ripstop.compat.horovod.tensorflow.keras_optimizer import exchange_before_loss_scaling
from ripstop.errors import UsageError

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state.

    Keras may build either only in the first batch, so they are sent after that. Weights that every
    rank has built are sent before it too.
    """

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__()
        on_host(device=device)
        self.root_rank, self.process_set = root_rank, process_set
        self.broadcast_done = False

    def on_train_begin(self, logs: _Logs = None) -> None:
        exchange_before_loss_scaling(self.model.optimizer)
        if not self.broadcast_done:
            counts = allgather_object(len(self.model.weights), "weight_counts", self.process_set)
            if len(set(counts)) == 1:
                broadcast_variables(self.model.weights, self.root_rank, self.process_set)

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if not self.broadcast_done:
            state = [*self.model.weights, *getattr(self.model.optimizer, "variables", ())]
            broadcast_variables(state, self.root_rank, self.process_set)
            self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Averages each of an epoch's metrics over the ranks that have it, for later callbacks."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
        on_host(device=device)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        values = {name: np.asarray(value) for name, value in logs.items()}
        numbers = {name: value for name, value in values.items() if value.dtype.kind in "fiu"}
        everyone = allgather_object(numbers, "MetricAverageCallback")
        for name in numbers:
            mean = np.mean([theirs[name] for theirs in everyone if name in theirs], axis=0)
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """From `start_epoch` until `end_epoch`, the rate is `initial_lr * multiplier(epoch)`.

    A constant `multiplier` applies once more in each epoch after `start_epoch`. Without
    `staircase`, the rate changes with each batch, and `epoch` has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(initial_lr, float | Real):
            raise UsageError(f"initial_lr must be a number, but is {initial_lr!r}.")
        self.initial_lr, self.multiplier = initial_lr, multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: _Logs = None) -> None:
        if not (self.staircase or self._steps()):
            raise UsageError(
                f"{type(self).__name__} needs the length of an epoch, which Keras does not know "
                "for this data. Give steps_per_epoch to the callback or to fit."
            )

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._adjust(epoch + batch / self._steps())
        elif batch == 0:
            self._adjust(epoch)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _steps(self) -> int:
        return self.steps_per_epoch or self.params.get("steps") or 0

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())

    def _adjust(self, epoch: float) -> None:
        if callable(self.multiplier):
            rate = self.initial_lr * self.multiplier(epoch)
        else:
            rate = self.initial_lr * self.multiplier ** (epoch - self.start_epoch)
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        old_rate, optimizer.learning_rate = self._rate(), rate
        if self.momentum_correction and getattr(optimizer, "momentum", None) and old_rate:
            # Keras keeps the rate inside its momentum buffers (Goyal et al. 2017, remark 2).
            for variable in optimizer.variables:
                if variable.name.endswith("momentum"):
                    variable.assign(variable * (rate / old_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate, batch by batch, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = (epoch + 1 / self._steps()) / warmup_epochs  # 1 in the last batch.
            return (1 + min(progress, 1) * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(
                f"\nEpoch {epoch + 1}: the warmup is over, at a learning rate of {self._rate():g}."
            )
