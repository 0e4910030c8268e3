"""One micro-batch of training or validation, by default or through the script's own functions."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import ripstop
from ripstop.compat.fabric.loggers import Logger
from ripstop.errors import UsageError

Evaluator = Callable[[Any, Any], Any]


def top1_percent(outputs: Any, labels: Any) -> float:
    """NaN unless the outputs are scores for the labels' classes."""
    fits = isinstance(outputs, Tensor) and isinstance(labels, Tensor) and outputs.ndim > 1
    if not fits or (guesses := outputs.argmax(1)).shape != labels.shape or outputs.shape[1] < 2:
        return math.nan
    return float(100 * (guesses == labels).double().mean())


class ModelView:
    """The `model` that `fn_step_train` and `fn_test` get: the module, with two more methods."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, loss_function: Any) -> None:
        self._parts = model, optimizer, loss_function
        self._outputs: Any = None

    def get_optimizer(self) -> Optimizer:
        return self._parts[1]

    def get_loss_function(self) -> Any:
        return self._parts[2]

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        self._outputs = self._parts[0](*inputs, **named)
        return self._outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts[0], name)


class OneBatch:
    """The `test_iter` that `fn_test` gets."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._rest = iter([batch])

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter([self._batch])

    def __next__(self) -> Any:
        return next(self._rest)


@dataclass
class Steps:
    model: nn.Module
    optimizer: Optimizer
    loss_function: Any
    metrics: dict[str, Evaluator]
    """One of them is "accuracy"."""
    fn_step_train: Any
    fn_test: Any
    fn_args: dict[str, Any]
    train_loader: Any
    logger: Logger | None
    _counts: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})

    def train(self, batch: Any, step: ripstop.Step) -> dict[str, Any]:
        results = self._forward(batch) if self.fn_step_train is None else self._custom_step(batch)
        self._log(results, training=True, epoch=step.epoch, workers=step.workers)
        return results

    def validate(self, batch: Any, epoch: int) -> dict[str, Any]:
        results = self._forward(batch) if self.fn_test is None else self._custom_test(batch)
        self._log(results, training=False, epoch=epoch, workers=0)
        return results

    def _forward(self, batch: Any) -> dict[str, Any]:
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            raise UsageError(
                "a batch must be (inputs, labels). Reshape it in fn_batch_collate, or give "
                "fn_step_train and fn_test."
            )
        outputs = self.model(batch[0])
        loss = self.loss_function(outputs, batch[1]).mean()
        return {"loss": loss} | self._measure(outputs, batch[1])

    def _measure(self, outputs: Any, labels: Any) -> dict[str, float]:
        outputs = outputs.detach() if isinstance(outputs, Tensor) else outputs
        return {
            n: _number(f"the metric {n}", fn(outputs, labels)) for n, fn in self.metrics.items()
        }

    def _view(self) -> ModelView:
        return ModelView(self.model, self.optimizer, self.loss_function)

    def _custom_step(self, batch: Any) -> dict[str, Any]:
        results: dict[str, float] = {}

        def eva(outputs: Any, labels: Any) -> float:
            results.update(self._measure(outputs, labels))
            return results["accuracy"]

        returned = self.fn_step_train(self._view(), batch, eva, self.train_loader, self.fn_args)
        if not (isinstance(returned, list | tuple) and len(returned) == 2):
            raise UsageError(f"fn_step_train must return (acc, loss), but returned {returned!r}.")
        accuracy, loss = (_number("fn_step_train's result", part) for part in returned)
        return results | {"loss": loss, "accuracy": accuracy}

    def _custom_test(self, batch: Any) -> dict[str, Any]:
        view = self._view()
        loss = _number("fn_test's result", self.fn_test(view, OneBatch(batch), self.fn_args))
        # It returns no accuracy, and only it knows what the script's evaluator would need.
        labels = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
        return {"loss": loss, "accuracy": top1_percent(view._outputs, labels)}

    def _log(self, results: dict[str, Any], *, training: bool, epoch: int, workers: int) -> None:
        if self.logger is not None:
            self._counts[training] += 1
            self.logger.log(
                {name: _number(name, value) for name, value in results.items()},
                training=training,
                iteration=self._counts[training],
                epoch=epoch,
                worker=int(os.environ.get("RIPSTOP_WORKER", 1)),
                workers=workers,
            )


def _number(what: str, value: Any) -> float:
    try:
        return float(value.detach().double().mean() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError):
        raise UsageError(f"{what} must be a number, but is {value!r}.") from None
