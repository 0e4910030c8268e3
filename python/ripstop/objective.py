"""How the Trainer turns a batch into a loss, a weight and an accuracy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

from torch import Tensor, nn

from ripstop.errors import UsageError
from ripstop.evaluation import Weighted

LossFunction = Callable[[Any, Any], Tensor]
WeightFunction = Callable[[Any], SupportsFloat]


@dataclass(frozen=True)
class Forward:
    loss: Tensor
    output: Any
    classes: Tensor | None
    """The targets, if they are class numbers."""
    weight: float | None
    """None for the number of samples."""


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    loss_fn: LossFunction | None
    weight_fn: WeightFunction | None

    def forward(self, batch: Any) -> Forward:
        output, targets = self._call_model(batch)
        loss = self.loss_fn(output, targets) if self.loss_fn else _part(output, "loss")
        if not isinstance(loss, Tensor):
            raise UsageError(
                "there is no loss. Give a loss_fn that returns a tensor, or have the model return "
                "something with a `loss`."
            )
        classes = targets if _are_classes(targets) else None
        weight = None
        if self.weight_fn is not None:
            weight = float(self.weight_fn(batch))
        elif classes is not None:
            weight = float(self._counted(classes).sum())
        return Forward(loss, output, classes, weight)

    def _call_model(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            if self.loss_fn is None:
                return self.model(**batch), batch.get("labels")
            if "labels" not in batch:
                raise UsageError(f'loss_fn needs "labels" in the batch, which has {list(batch)}.')
            return self.model(**{k: v for k, v in batch.items() if k != "labels"}), batch["labels"]
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise UsageError(
                f"a batch must be (x, y) or a mapping, but is a {type(batch).__name__}{size}. "
                "Reshape it in collate_fn, or write the loop with ripstop.Job."
            )
        if self.loss_fn is None:
            raise UsageError("batches of (x, y) need a loss_fn. Give one to the Trainer.")
        return self.model(batch[0]), batch[1]

    def _counted(self, classes: Tensor) -> Tensor:
        return classes.long() != int(getattr(self.loss_fn, "ignore_index", -100))

    def validate(self, batch: Any) -> dict[str, Any]:
        result = self.forward(batch)
        loss = result.loss.item()
        metrics = {"loss": loss if result.weight is None else Weighted(loss, result.weight)}
        logits, classes = _part(result.output, "logits"), result.classes
        if not isinstance(logits, Tensor) or classes is None or logits.ndim != classes.ndim + 1:
            return metrics
        # torch's losses have the classes second, and models that compute their own have them last.
        for dim in (1, -1) if self.loss_fn else (-1, 1):
            if logits.shape[dim] > 1 and (guesses := logits.argmax(dim)).shape == classes.shape:
                hits = (guesses == classes)[self._counted(classes)]
                metrics["accuracy"] = Weighted(hits.double().mean().item(), hits.numel())
                break
        return metrics


def _part(output: Any, name: str) -> Any:
    """A named part of a model's output, or the output itself if it is one tensor."""
    if isinstance(output, Tensor):
        return output
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _are_classes(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.is_complex())
