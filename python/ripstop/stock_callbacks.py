"""Callbacks that come with Ripstop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ripstop import session
from ripstop.callback import Callback
from ripstop.errors import UsageError, whole_number
from ripstop.metrics import Goal, Mode

if TYPE_CHECKING:
    from ripstop.step import Step
    from ripstop.trainer import Trainer


class EarlyStopping(Callback):
    """Ends `fit` after `patience` validations in a row that are no better than the best.

    Args:
        monitor: The validation metric.
        min_delta: By how much it must get better.
        mode: "min" or "max". The default is "min" for a name that ends in "loss", else "max".
    """

    def __init__(
        self,
        monitor: str = "loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode | None = None,
    ) -> None:
        if not min_delta >= 0:
            raise UsageError(f"min_delta must be at least 0, but is {min_delta}.")
        self._goal = Goal("EarlyStopping", monitor, mode)
        self._patience = whole_number("patience", patience, least=1)
        self._min_delta = min_delta
        self._best: float | None = None
        self._waited = 0

    def on_eval_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        value = self._goal.value_in(metrics)
        if self._goal.beats(value, self._best, self._min_delta):
            self._best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited >= self._patience:
            self._waited = 0  # A further `fit` has its full patience.
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]


class AveragedWeights(Callback):
    """Keeps a copy of `model` whose parameters are a moving average over the steps.

    Args:
        decay: The old average's share in each update. With None, all steps count equally.

    Attributes:
        model: The copy, with the trained model's buffers. `fit` writes it to the run folder's
            averaged.safetensors, that of a second such callback to averaged-2.safetensors.
    """

    def __init__(self, model: nn.Module, *, decay: float | None = 0.999) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise UsageError(f"decay must be from 0 to 1, but is {decay}.")
        self._trained: nn.Module = getattr(model, "_orig_mod", model)
        update = None if decay is None else get_ema_multi_avg_fn(decay)
        self._average = AveragedModel(self._trained, multi_avg_fn=update)
        self.model: nn.Module = self._average.module.eval()

    def on_step_end(self, trainer: Trainer, step: Step) -> None:
        self._average.update_parameters(self._trained)

    def on_train_end(self, trainer: Trainer) -> None:
        averages = [c for c in trainer._callbacks if isinstance(c, AveragedWeights)]
        number = averages.index(self) + 1 if self in averages else 1
        name = "averaged" if number == 1 else f"averaged-{number}"
        session.current().export(name, self.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self._average.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average.load_state_dict(state)
