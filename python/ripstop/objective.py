"""How the Trainer turns a batch into a loss, a weight and an accuracy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from torch import Tensor, nn
from torch.nn import functional as F

from ripstop import huggingface
from ripstop.errors import UsageError
from ripstop.evaluation import Weighted

LossFunction = Callable[[Any, Any], Tensor]
WeightFunction = Callable[[Any], SupportsFloat]


@dataclass(frozen=True)
class Forward:
    loss: Tensor | float | None
    """A plain number has been backpropagated already."""
    weight: float | None
    """None for the number of samples."""
    outputs: Any = None
    targets: Any = None
    values: Mapping[str, Any] = field(default_factory=dict)
    """What else a step function has returned."""


class Objective:
    def __init__(
        self, model: Any, loss_fn: LossFunction | None, weight_fn: WeightFunction | None
    ) -> None:
        self._model = model
        self._loss_fn = loss_fn
        self._weight_fn = weight_fn
        pretrained = huggingface.pretrained_in(model) if isinstance(model, nn.Module) else None
        self._pretrained = pretrained is not None
        self._causal = self._pretrained and loss_fn is None and huggingface.is_causal(pretrained)

    def has_loss(self) -> bool:
        """Whether `forward` is sure to have one."""
        return isinstance(self._model, nn.Module) and (self._pretrained or bool(self._loss_fn))

    def forward(self, batch: Any) -> Forward:
        output, targets = self._call_model(batch)
        logits = _part(output, "logits")
        outputs = output if logits is None else logits
        if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
            targets = targets.to(outputs.device)  # The user may have spread the model.
        if self._loss_fn is None:
            loss = _part(output, "loss")
        else:
            loss = self._loss_fn(outputs if _is_torchs(self._loss_fn) else output, targets)
        if not isinstance(loss, Tensor):
            raise UsageError(
                "there is no loss. Give a loss_fn that returns a tensor, or have the model return "
                'something with a `loss`, for which most need "labels" in the batch.'
            )
        if self._causal and logits is not None and _are_classes(targets):
            outputs = logits[:, logits.shape[1] - targets.shape[1] - 1 : -1]
        return Forward(loss, self._weight(batch, targets), outputs, targets)

    def custom(self, name: str, batch: Any, result: Any) -> Forward:
        """Makes sense of what the user's function `name` has returned for the batch."""
        if not isinstance(result, Tensor | float | Mapping | None):
            raise UsageError(
                f"{name} must return the loss, a dict or None, but returned a "
                f"{type(result).__name__}."
            )
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        loss, outputs = values.pop("loss", None), values.pop("outputs", None)
        targets = values.pop("targets", None)
        if targets is None and isinstance(batch, Mapping) and "labels" in batch:
            targets = self._targets_of(batch)
        elif targets is None and _is_pair(batch):
            targets = batch[1]
        elif targets is None and self._causal and isinstance(batch, Mapping):
            targets = self._targets_of(huggingface.inputs_of(batch, causal=True))
        return Forward(loss, self._weight(batch, targets), outputs, targets, values)

    def _call_model(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            if self._pretrained:
                batch = huggingface.inputs_of(batch, causal=self._causal)
            if self._loss_fn is None:
                return self._model(**batch), self._targets_of(batch)
            if "labels" not in batch:
                raise UsageError(f'loss_fn needs "labels" in the batch, which has {list(batch)}.')
            inputs = {name: value for name, value in batch.items() if name != "labels"}
            return self._model(**inputs), batch["labels"]
        if not _is_pair(batch):
            size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise UsageError(
                f"a batch must be (x, y) or a mapping, but is a {type(batch).__name__}{size}. "
                "Reshape it in collate_fn, or give the Trainer a step_fn."
            )
        if self._loss_fn is None:
            raise UsageError("batches of (x, y) need a loss_fn. Give one to the Trainer.")
        return self._model(batch[0]), batch[1]

    def _targets_of(self, batch: Mapping[str, Any]) -> Any:
        labels = batch.get("labels")
        # Nothing predicts the first token.
        return labels[:, 1:] if self._causal and labels is not None and labels.ndim > 1 else labels

    def _loss_option(self, name: str, default: Any) -> Any:
        """From a loss module, or from a functools.partial of a loss function."""
        keywords = getattr(self._loss_fn, "keywords", {})
        return keywords.get(name, getattr(self._loss_fn, name, default))

    def _counted(self, classes: Tensor) -> Tensor:
        return classes.long() != int(self._loss_option("ignore_index", huggingface.IGNORED))

    def _weight(self, batch: Any, targets: Any) -> float | None:
        """What the loss is a mean over."""
        if self._weight_fn is not None:
            return float(self._weight_fn(batch))
        if not _are_classes(targets):
            return None
        counted = self._counted(targets)
        by_class = isinstance(self._loss_fn, nn.CrossEntropyLoss | nn.NLLLoss) or (
            getattr(self._loss_fn, "func", None) in (F.cross_entropy, F.nll_loss)
        )
        if by_class and (class_weights := self._loss_option("weight", None)) is not None:
            return float(class_weights[targets[counted].long()].sum())
        return float(counted.sum())

    def accuracy(self, result: Forward) -> Weighted | None:
        logits, classes = result.outputs, result.targets
        if not (isinstance(logits, Tensor) and _are_classes(classes)):
            return None
        # torch's losses have the classes second, and models that compute their own have them last.
        for dim in (1, logits.ndim - 1) if self._loss_fn else (logits.ndim - 1, 1):
            if not 0 < dim < logits.ndim or logits.shape[dim] < 2:
                continue
            if logits.shape[:dim] + logits.shape[dim + 1 :] == classes.shape:
                hits = (logits.detach().max(dim).indices == classes)[self._counted(classes)]
                return Weighted(hits.double().mean().item(), hits.numel())
        return None


def _part(output: Any, name: str) -> Any:
    """A named part of a model's output, or the output itself if it is one tensor."""
    if isinstance(output, Tensor):
        return output
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_torchs(loss_fn: Any) -> bool:
    """Those take the logits. A script's own function gets the model's whole output."""
    return str(getattr(getattr(loss_fn, "func", loss_fn), "__module__", "")).startswith("torch.")


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2


def _are_classes(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.is_complex())
