"""What a researcher learns of a round."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ripstop.display import plain
from ripstop.errors import JobFailed
from ripstop.federated import _core

_MOST_NAMED = 10


@dataclass(frozen=True)
class Reply:
    """One node's answer. Without an `error`, it was counted."""

    error: str | None
    samples: int
    """Those that it trains on, or in an evaluation those that it holds out. 0 if withheld."""
    steps: int
    loss: float
    """The mean over its steps' samples. NaN if withheld."""
    before: dict[str, float]
    """The global model's metrics on its held-out samples."""
    after: dict[str, float]
    """Those of the model that it has trained."""
    device: str
    warnings: tuple[str, ...]
    training_s: float
    cpu_s: float
    total_s: float
    """From the round's start until the hub had its reply."""
    epsilon: float
    """With `dp_args`, what its data set has spent in all experiments so far. Otherwise NaN."""
    delta: float
    """At which that holds. The node's owner chooses it."""

    @classmethod
    def _of(cls, raw: Mapping[str, Any]) -> "Reply":
        """It comes from another site, so anything in it may have any type."""
        warnings, steps = raw.get("warnings"), raw.get("steps")
        figures = ("training_s", "cpu_s", "total_s", "epsilon", "delta")
        return cls(
            raw.get("error"),
            raw.get("samples", 0),
            steps if isinstance(steps, int) else 0,
            number(raw.get("loss")),
            _metrics(raw.get("before")),
            _metrics(raw.get("after")),
            str(raw.get("device", "")),
            tuple(map(str, warnings)) if isinstance(warnings, list) else (),
            *(number(raw.get(key)) for key in figures),
        )


@dataclass(frozen=True)
class Round:
    """A round, or an evaluation. Its means are over the counted nodes, weighted by samples."""

    number: int
    """From 1. An evaluation has that of the last round."""
    loss: float
    before: dict[str, float]
    after: dict[str, float]
    replies: dict[str, Reply]

    @classmethod
    def _of(cls, number: int, replies: dict[str, Any]) -> "Round":
        pooled = _core.pool_replies(replies)
        before, after = _metrics(pooled["before"]), _metrics(pooled["after"])
        return cls(number, pooled["loss"], before, after, _replies(replies))


class RoundFailed(JobFailed):
    """The model is as it was, and running again repeats the round.

    Attributes:
        replies: Of the nodes that had answered or failed by then.
    """

    def __init__(
        self, what: str, cause: str = "", replies: Mapping[str, Any] | None = None
    ) -> None:
        self.replies = _replies(replies or {})
        lines = [f"node {node}: {r.error}" for node, r in self.replies.items() if r.error]
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
        head = f"{what} failed: {cause.rstrip('.')}. The model is unchanged." if cause else what
        super().__init__(plain("\n  ".join([head, *lines])))


def number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) else math.nan


def _metrics(held_out: Any) -> dict[str, float]:
    metrics = held_out.get("metrics") if isinstance(held_out, dict) else None
    return {n: number(v) for n, v in metrics.items()} if isinstance(metrics, dict) else {}


def _replies(raw: Mapping[str, Any]) -> dict[str, Reply]:
    return {node: Reply._of(reply) for node, reply in raw.items()}
