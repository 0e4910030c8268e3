"""The base of a user's aggregator."""

from collections.abc import Sequence
from typing import Any

from ripstop.errors import UsageError


class Aggregator:
    """`model_params` and `weights` are lists in version 3.4, and dicts by node in 6."""

    def __init__(self) -> None:
        self._aggregator_params: Any = None

    @staticmethod
    def normalize_weights(weights: Sequence[float]) -> list[float]:
        total = sum(weights)
        return [weight / total if total else 1 / len(weights) for weight in weights]

    def aggregate(self, model_params: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(f"{type(self).__name__} needs a method aggregate.")
