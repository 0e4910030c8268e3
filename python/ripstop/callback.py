"""Hooks into `Trainer.fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ripstop.step import Step
    from ripstop.trainer import Trainer


class Callback:
    """Override any of these methods. They run on every worker.

    They may change the model and the optimizer, provided that all workers do the same. A callback
    with `state_dict` and `load_state_dict` is carried with the weights.

    Attributes:
        audited: Set it to False if that state may differ between workers, as timings do.
    """

    audited = True

    def on_train_begin(self, trainer: Trainer) -> None:
        """As `fit` starts. On a worker that catches up, the state is loaded after this."""

    def on_epoch_begin(self, trainer: Trainer, epoch: int) -> None:
        """Before the epoch's first micro-batch."""

    def on_step_end(self, trainer: Trainer, step: Step) -> None:
        """After the optimizer and the scheduler have stepped."""

    def on_eval_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """After a validation, with its "loss" and, for class targets, its "accuracy"."""

    def on_epoch_end(self, trainer: Trainer, epoch: int) -> None:
        """After the epoch's validation. `trainer.history` has the epoch."""

    def on_train_end(self, trainer: Trainer) -> None:
        """As `fit` returns. Like the code after `fit`, it also runs on a worker that catches up."""
