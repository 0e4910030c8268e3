"""The module `callbacks`: base classes for a script's callbacks and loggers."""

from typing import Any

__all__ = ["Callback", "LoggerCallback"]


class Callback:
    """Runs on every worker. `train` sets `model`, and `params` with "optimizer" and "epochs"."""

    model: Any
    params: dict[str, Any]

    def on_epoch_begin(self, epoch: int) -> None:
        """Epochs count from 0."""

    def on_epoch_end(self, epoch: int, save_model: bool = False) -> None:
        """`save_model` says whether this epoch's .pth files are about to be written."""


class LoggerCallback:
    """Override the methods in either generation's form."""

    def on_train_begin(self) -> None:
        pass

    def log_train_metrics(self, *arguments: Any, **named: Any) -> None:
        """(loss, acc, completed_batch, worker), or (metrics, iteration, epoch, workers)."""

    def log_test_metrics(self, *arguments: Any, **named: Any) -> None:
        """(loss, acc, completed_batch, worker), or (metrics, iteration, epoch)."""

    def on_train_end(self) -> None:
        pass
