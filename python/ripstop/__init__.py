"""Train PyTorch models on workers that come and go, and get the same weights to the bit.

The names in `__all__` are the public interface. The modules behind them are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ripstop.errors import JobFailed, MismatchError, RipstopError, StorageError, UsageError

if TYPE_CHECKING:
    from ripstop import compat, federated
    from ripstop.callback import Callback
    from ripstop.data import steps_per_epoch
    from ripstop.job import Job
    from ripstop.metrics import Metric
    from ripstop.monitor import Monitor
    from ripstop.pipeline.options import Pipeline
    from ripstop.pretrained import load_weights
    from ripstop.randomness import seed
    from ripstop.session import is_leader
    from ripstop.side_effects import once
    from ripstop.step import Step
    from ripstop.stock_callbacks import AveragedWeights, EarlyStopping
    from ripstop.stream import Stream
    from ripstop.trainer import Trainer
    from ripstop.weights import digest

__all__ = [
    "AveragedWeights",
    "Callback",
    "EarlyStopping",
    "Job",
    "JobFailed",
    "Metric",
    "MismatchError",
    "Monitor",
    "Pipeline",
    "RipstopError",
    "Step",
    "StorageError",
    "Stream",
    "Trainer",
    "UsageError",
    "compat",
    "digest",
    "federated",
    "is_leader",
    "load_weights",
    "once",
    "seed",
    "steps_per_epoch",
]

# Loaded on first use, so that the command line answers without importing torch.
_MODULES = {
    "AveragedWeights": "stock_callbacks",
    "Callback": "callback",
    "EarlyStopping": "stock_callbacks",
    "Job": "job",
    "Metric": "metrics",
    "Monitor": "monitor",
    "Pipeline": "pipeline.options",
    "Step": "step",
    "Stream": "stream",
    "Trainer": "trainer",
    "digest": "weights",
    "is_leader": "session",
    "load_weights": "pretrained",
    "once": "side_effects",
    "seed": "randomness",
    "steps_per_epoch": "data",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("compat", "federated"):
            return import_module(f"ripstop.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'ripstop' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"ripstop.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
