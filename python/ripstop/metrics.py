"""What the Trainer measures besides the loss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from torch import Tensor

from ripstop.errors import UsageError, one_of
from ripstop.evaluation import Rows, Weighted
from ripstop.objective import Forward, Objective

MetricFunction = Callable[[Any, Any], SupportsFloat]
Mode = Literal["min", "max"]


@dataclass(frozen=True)
class Metric:
    """`fn(outputs, targets)` as a metric of the Trainer.

    By default it gives a batch's mean, in training and in validation. With `gather=True` it is
    called once, on the outputs and targets of the whole validation set, as F1 and AUC need.
    """

    fn: MetricFunction
    gather: bool = False


class Metrics:
    def __init__(self, objective: Objective, given: Mapping[str, Metric | MetricFunction]) -> None:
        if not isinstance(given, Mapping):
            raise UsageError("metrics must be a dict from names to functions.")
        self._objective = objective
        self._per_batch: dict[str, MetricFunction] = {}
        self._gathered: dict[str, MetricFunction] = {}
        for name, item in given.items():
            metric = item if isinstance(item, Metric) else Metric(item)
            if not callable(metric.fn) or name in ("loss", "epoch", "step"):
                raise UsageError(
                    f"metrics[{name!r}] must be a function of (outputs, targets), under a name "
                    "other than loss, epoch and step."
                )
            (self._gathered if metric.gather else self._per_batch)[name] = metric.fn

    def names(self) -> set[str]:
        return {"loss", "accuracy", *self._per_batch, *self._gathered}

    def of_batch(self, result: Forward) -> dict[str, Any]:
        values = dict(result.values)
        if result.outputs is None or result.weight == 0:
            return values
        for name, fn in self._per_batch.items():
            values[name] = float(fn(_plain(result.outputs), result.targets))
        if "accuracy" not in values | self._gathered:
            accuracy = self._objective.accuracy(result)
            if accuracy is not None and accuracy.weight > 0:
                values["accuracy"] = accuracy
        return values

    def for_validation(self, result: Forward) -> dict[str, Any]:
        values = self.of_batch(result)
        if result.loss is not None:
            values = {"loss": result.loss} | values
        if result.weight is not None:
            values = {name: _weighted(value, result.weight) for name, value in values.items()}
        if result.outputs is None and (self._per_batch or self._gathered):
            raise UsageError('the metrics need "outputs" in the dict that eval_fn returns.')
        if self._gathered:
            values |= {"outputs": Rows(_plain(result.outputs)), "targets": Rows(result.targets)}
        return values

    def of_gathered(self, results: dict[str, Any]) -> dict[str, float]:
        """Takes the gathered tensors out of a validation's results."""
        outputs, targets = results.pop("outputs", None), results.pop("targets", None)
        return {name: float(fn(outputs, targets)) for name, fn in self._gathered.items()}


def _plain(outputs: Any) -> Any:
    """As NumPy takes them, which has no bfloat16."""
    if not isinstance(outputs, Tensor):
        return outputs
    narrow = outputs.is_floating_point() and outputs.itemsize < 4
    return outputs.detach().float() if narrow else outputs.detach()


def _weighted(value: Any, weight: float) -> Weighted:
    if isinstance(value, Weighted):
        return value
    return Weighted(float(value.double().mean() if isinstance(value, Tensor) else value), weight)


class Goal:
    """A validation metric, and the direction in which it gets better."""

    def __init__(self, user: str, metric: str, mode: Mode | None) -> None:
        one_of(f"{user}'s mode", mode, ("min", "max", None))
        self._user = user
        self._metric = metric
        self._sign = 1 if (mode or ("min" if metric.endswith("loss") else "max")) == "min" else -1

    def value_in(self, validation: Mapping[str, float]) -> float:
        if self._metric not in validation:
            raise UsageError(
                f"{self._user} follows {self._metric!r}, but the validation gives only "
                f"{list(validation)}. Name one of those, or add it to metrics."
            )
        return validation[self._metric]

    def beats(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        return self._sign * value < (math.inf if best is None else self._sign * best - margin)
