"""How a Trainer's model is split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

from ripstop import _core
from ripstop.errors import UsageError, one_of, whole_number
from ripstop.pipeline.blocks import check_names

_SCHEDULES = {
    "1f1b": _core.Schedule.ONE_FORWARD_ONE_BACKWARD,
    "gpipe": _core.Schedule.GPIPE,
    "serial": _core.Schedule.SERIAL,
}
_BALANCES = {"time": _core.Balance.TIME, "memory": _core.Balance.MEMORY}


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """How the stages of a split model work together. None of it changes the result.

    Args:
        schedule: With "1f1b", stage s of S keeps the activations of S - s micro-batches. "gpipe"
            keeps those of all. "serial" keeps one's, and leaves all stages but one idle.
        balance: What the cuts even out: the stages' "time", or their "memory".
        recompute: Keep only a stage's input, and repeat its forward pass before the backward.
    """

    schedule: Literal["1f1b", "gpipe", "serial"] = "1f1b"
    balance: Literal["time", "memory"] = "time"
    recompute: bool = False

    def __post_init__(self) -> None:
        one_of("schedule", self.schedule, tuple(_SCHEDULES))
        one_of("balance", self.balance, tuple(_BALANCES))


@dataclass(frozen=True)
class Wish:
    """The Trainer's `stages`, `split_at` and `pipeline`."""

    stages: int
    split_at: tuple[str, ...]
    pipeline: Pipeline

    @classmethod
    def of(
        cls,
        model: nn.Module | Sequence[nn.Module],
        stages: int | None,
        split_at: Sequence[str] | None,
        pipeline: Pipeline | None,
    ) -> "Wish | None":
        """None for a model that stays whole."""
        names = (split_at,) if isinstance(split_at, str) else tuple(split_at or ())
        count = len(names) + 1 if stages is None else whole_number("stages", stages, least=1)
        if names and count != len(names) + 1:
            raise UsageError(
                f"split_at makes {len(names) + 1} stages, but stages is {count}. Leave stages out."
            )
        if not isinstance(pipeline, Pipeline | None):
            raise UsageError(f"pipeline must be a ripstop.Pipeline, but is {pipeline!r}.")
        if count == 1:
            if pipeline is not None:
                raise UsageError("pipeline has no use with one stage. Give stages=2 or more.")
            return None
        if not isinstance(model, nn.Module):
            raise UsageError("a list of models cannot be split. Put them into one module.")
        pipeline = pipeline or Pipeline()
        if names and pipeline.balance != Pipeline.balance:
            raise UsageError("split_at fixes the cuts, so balance has no use. Leave one out.")
        check_names(model, names)
        return cls(count, names, pipeline)

    def for_core(self) -> _core.PipelineOptions:
        return _core.PipelineOptions(self.stages, _SCHEDULES[self.pipeline.schedule])

    def goal(self, engines: int, capacity_bytes: int | None) -> _core.PartitionGoal:
        how = self.pipeline
        schedule, balance = _SCHEDULES[how.schedule], _BALANCES[how.balance]
        return _core.PartitionGoal(
            self.stages, engines, schedule, bool(how.recompute), balance, capacity_bytes
        )
