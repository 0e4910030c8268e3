"""Calls a script's loggers in the form that they expect."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

import ripstop
from ripstop.compat.calls import call_method
from ripstop.compat.fabric import attributes
from ripstop.compat.fabric.callbacks import LoggerCallback
from ripstop.errors import UsageError

_METHODS = ("log_train_metrics", "log_test_metrics", "on_train_begin", "on_train_end")


def _own_parameters(logger: object, name: str) -> list[inspect.Parameter] | None:
    method = getattr(logger, name, None)
    if method is None or getattr(method, "__func__", None) is getattr(LoggerCallback, name):
        return None
    return list(inspect.signature(method).parameters.values())


def _is_newer(logger: object) -> bool:
    """Parameter names vary, so they are only the first of several signs."""
    train, test = (_own_parameters(logger, name) for name in _METHODS[:2])
    for parameters in filter(None, (train, test)):
        first = parameters[0].name.lower()
        if "metric" in first or "loss" in first:
            return "metric" in first
    if train and (len(train) == 3 or train[-1].default == 0):
        return False
    if test:
        return len(test) == 3
    return train is not None and train[-1].default is inspect.Parameter.empty


class Logger:
    def __init__(self, argument: str, logger: Any, model: nn.Module) -> None:
        if isinstance(logger, type) or not any(hasattr(logger, name) for name in _METHODS):
            raise UsageError(f"{argument} must be a LoggerCallback object, but is {logger!r}.")
        self.target = logger
        self._model = model
        self._newer = _is_newer(logger)

    def gathered(self) -> dict[str, Any]:
        return attributes.capture(self.target, self._model)

    def twin(self) -> "Logger":
        """With lists of its own, for an object that is both driver and worker logger."""
        twin = copy.copy(self)
        twin.target = copy.copy(self.target)
        for name, value in self.gathered().items():
            setattr(twin.target, name, copy.deepcopy(value))
        return twin

    def log(
        self,
        metrics: Mapping[str, float | None],
        *,
        training: bool,
        iteration: int,
        epoch: int,
        worker: int,
        workers: int,
    ) -> None:
        numbers = {name: math.nan if v is None else float(v) for name, v in metrics.items()}
        older = numbers.get("loss", math.nan), numbers.get("accuracy", math.nan), iteration, worker
        newer = (numbers, iteration, epoch, workers)[: 4 if training else 3]
        name = "log_train_metrics" if training else "log_test_metrics"
        call_method(self.target, name, *(newer if self._newer else older))


class DriverLogger(ripstop.Monitor):
    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._epoch = 0

    def on_train_begin(self) -> None:
        call_method(self._logger.target, "on_train_begin")

    def on_step(self, event: dict[str, Any]) -> None:
        self._epoch = event["epoch"]
        metrics = {"loss": event["loss"]} | event["metrics"]
        self._log(metrics, training=True, iteration=event["step"] + 1, workers=event["workers"])

    def on_eval(self, event: dict[str, Any]) -> None:
        self._log(event["metrics"], training=False, iteration=event["step"], workers=0)

    def _log(self, metrics: dict[str, Any], **where: Any) -> None:
        self._logger.log(metrics, epoch=self._epoch, worker=0, **where)

    def on_train_end(self) -> None:
        call_method(self._logger.target, "on_train_end")

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "attributes": self._logger.gathered()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch = state["epoch"]
        attributes.restore(self._logger.target, state["attributes"])
