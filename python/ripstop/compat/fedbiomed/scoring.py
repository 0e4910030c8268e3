"""What a node's test gives: a `testing_step`'s results, or a `test_metric` over all samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

BY_CLASS = ("F1_SCORE", "PRECISION", "RECALL")


def named(result: Any) -> dict[str, float]:
    """What a `testing_step` has returned."""
    if isinstance(result, Mapping):
        return {name: float(value) for name, value in result.items()}
    if isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0:
        return {f"Custom_{number}": float(value) for number, value in enumerate(result, 1)}
    return {"Custom": float(result)}


def measure(name: str, pairs: Sequence[tuple[Tensor, Tensor]], options: Mapping[str, Any]) -> float:
    """`pairs` has each batch's outputs and targets."""
    outputs, targets = (
        torch.cat(part).double().unsqueeze(-1).flatten(1) for part in zip(*pairs, strict=True)
    )
    if name == "ACCURACY" or name in BY_CLASS:
        guessed = outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0.5).long()
        true = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].long()
        return _of_classes(name, guessed, true, options)
    errors = outputs - targets
    if name == "EXPLAINED_VARIANCE":
        return float((1 - errors.var(0, correction=0) / targets.var(0, correction=0)).mean())
    return float((errors.square() if name == "MEAN_SQUARE_ERROR" else errors.abs()).mean())


def _of_classes(name: str, guessed: Tensor, true: Tensor, options: Mapping[str, Any]) -> float:
    classes = torch.cat([guessed, true]).unique()
    average = options.get("average", "binary" if int(classes.max()) < 2 else "weighted")
    if name == "ACCURACY" or average == "micro":
        return float((guessed == true).double().mean())
    if average == "binary":
        classes = torch.tensor([options.get("pos_label", 1)])
    said, are = guessed[:, None] == classes, true[:, None] == classes
    counts = {"PRECISION": said.sum(0), "RECALL": are.sum(0)}
    whole = counts.get(name, (said.sum(0) + are.sum(0)) / 2)
    scores = ((said & are).sum(0).double() / whole).nan_to_num(0)
    return float(
        (scores * are.sum(0)).sum() / len(true) if average == "weighted" else scores.mean()
    )
