"""What a researcher sends to the nodes: a plan, and how much to train it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ripstop.errors import UsageError, one_of, real_number, whole_number
from ripstop.federated.sources import Source


class Plan:
    """The code that runs at each node. Write `build_model`, and whatever else differs.

    A node builds the plan anew for each round, under a seed, so nothing carries over but the model.

    Attributes:
        args: The experiment's `args`.
    """

    def __init__(self, args: Mapping[str, Any]) -> None:
        self.args = args

    def build_model(self) -> nn.Module:
        raise UsageError(f"{type(self).__name__} needs a method build_model.")

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        return torch.optim.Adam(model.parameters())

    def load_data(self, source: Source) -> Dataset[Any]:
        """All of the node's samples. The held-out ones are taken from these."""
        return source.load()

    def build_loader(self, data: Dataset[Any], batch_size: int, training: bool) -> Iterable[Any]:
        return DataLoader(data, batch_size, shuffle=training)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch is on the model's device."""
        inputs, targets = batch
        return cross_entropy(model(inputs), targets)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, float | Tensor]:
        """Means over a held-out batch: the loss, and with the default loss the accuracy."""
        if type(self).loss is not Plan.loss:
            return {"loss": self.loss(model, batch)}
        inputs, targets = batch
        logits = model(inputs)
        classes = targets.argmax(1) if targets.is_floating_point() else targets
        accuracy = (logits.argmax(1) == classes).double().mean()
        return {"loss": cross_entropy(logits, targets), "accuracy": accuracy}

    def evaluate(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float | Tensor]:
        """In place of `metrics`, for what is no mean over samples, such as an F1 score."""
        sums, samples = defaultdict[str, float](float), 0
        for batch in batches:
            samples += (size := samples_in(batch))
            for name, value in self.metrics(model, batch).items():
                sums[name] += size * float(value)
        return {name: total / samples for name, total in sums.items()}

    def finish(self, model: nn.Module) -> None:
        """May change the trained weights before they leave the node."""

    @classmethod
    def _as_plan(cls, args: Mapping[str, Any]) -> "Plan":
        """Other systems' plans have this method too."""
        return cls(args)


def samples_in(batch: Any) -> int:
    """The length of the batch's first tensor or list of plain values."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple) and isinstance(batch[0], Tensor | Mapping | list | tuple):
        return samples_in(batch[0])
    is_scalar = getattr(batch, "ndim", None) == 0 or not hasattr(batch, "__len__")
    return 1 if is_scalar else len(batch)


@dataclass(frozen=True, kw_only=True)
class Training:
    """What each node does in a round.

    Args:
        epochs: Passes over the node's training samples.
        max_batches: Of each epoch.
        steps: Exactly this many steps, in place of `epochs`.
        held_out: The share of each node's samples that never trains. It is the same in each round.
        evaluate_before: Evaluate the global model on those samples in each round.
        evaluate_after: Likewise the model that the node has just trained.
        use_gpu: A wish. The node's owner decides.
        share_buffers: If False, buffers such as BatchNorm's statistics stay as they were built.
        log_every: Steps between two reports of progress, or 0 for none.
        dp_args: Differential privacy, as a dict of `type`, `sigma` and `clip`. The type "local" is
            DP-SGD. With "central", each node clips its whole update and adds noise to it.
        statistics: If False, nodes tell neither losses nor numbers of samples. It needs `secagg`.
    """

    epochs: int = 1
    batch_size: int = 32
    max_batches: int | None = None
    steps: int | None = None
    held_out: float = 0.0
    evaluate_before: bool = False
    evaluate_after: bool = False
    use_gpu: bool = False
    share_buffers: bool = True
    log_every: int = 10
    dp_args: Mapping[str, Any] | None = None
    statistics: bool = True

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"held_out": real_number("held_out", self.held_out, 0, 1)}
        leasts = {"epochs": 0, "batch_size": 1, "max_batches": 1, "steps": 0, "log_every": 0}
        for name, least in leasts.items():
            if (value := getattr(self, name)) is not None or name not in ("max_batches", "steps"):
                checked[name] = whole_number(name, value, least=least)
        for name in ("evaluate_before", "evaluate_after", "use_gpu", "share_buffers", "statistics"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False, but is {value!r}.")
        vars(self).update(checked, dp_args=checked_dp_args(self.dp_args))
        if self.steps is not None and self.epochs != 1:
            raise UsageError("give either steps or epochs, not both.")
        if (self.evaluate_before or self.evaluate_after) and not self.held_out:
            raise UsageError("there is nothing to evaluate on. Give held_out, such as 0.1.")
        if (self.evaluate_before or self.evaluate_after) and not self.statistics:
            raise UsageError("with statistics=False, nodes do not evaluate.")


def checked_dp_args(given: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or {*given, "type"} != {"type", "sigma", "clip"}:
        raise UsageError(f"dp_args must be a dict of type, sigma and clip, but is {given!r}.")
    one_of("the type in dp_args", kind := given.get("type", "central"), ("local", "central"))
    numbers = {n: real_number(f"{n} in dp_args", given[n], 1e-9, 1e9) for n in ("sigma", "clip")}
    return {"type": kind} | numbers
