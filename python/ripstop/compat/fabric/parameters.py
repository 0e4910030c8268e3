"""The module `pth_parameter_mgr`: hyperparameters from `<script>.conf` or ps.conf."""

import os
import sys
from pathlib import Path
from typing import Any

from torch import nn, optim

from ripstop.compat.fabric import conf
from ripstop.errors import UsageError

__all__ = [
    "getEpoch",
    "getLearningRate",
    "getOptimizer",
    "getTestBatchSize",
    "getTestData",
    "getTrainBatchSize",
    "getTrainData",
    "getValData",
]

# Scripts put their folder first, import this, and may then put others before it.
# Through the environment, workers that `train` starts know it too.
_FIRST_ON_PATH = os.environ.setdefault("RIPSTOP_CONF_DIR", os.path.abspath(sys.path[0]))


def _candidates() -> list[Path]:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook")
    folders = [Path(os.path.abspath(f)) for f in (sys.path[0], _FIRST_ON_PATH, script.parent)]
    names = (f"{script.stem}.conf", f"{script.name}.conf", "ps.conf")
    return [folder / name for name in names for folder in dict.fromkeys(folders)]


def _file() -> Path | None:
    return next((path for path in _candidates() if path.is_file()), None)


def _settings() -> dict[str, Any]:
    return conf.read(path) if (path := _file()) else {}


def _required(key: str, *fallbacks: str) -> int:
    settings = _settings()
    for name in (key, *fallbacks):
        if name in settings:
            return int(settings[name])
    if path := _file():
        raise UsageError(f"{path} has no {key}. Add a line such as {key}=10.")
    folders = ", ".join(dict.fromkeys(str(path.parent) for path in _candidates()))
    raise UsageError(f"there is no ps.conf in {folders}. Write one with a line such as {key}=10.")


def getEpoch() -> int:
    return _required("epoch")


def getTrainBatchSize() -> int:
    return _required("batch_size")


def getTestBatchSize() -> int:
    return _required("test_batch_size", "batch_size")


def _data(key: str, as_files: bool) -> str | list[str]:
    folder = str(_settings().get(key) or os.environ.get("DATA_DIR") or Path("data").absolute())
    return sorted(str(p) for p in Path(folder).iterdir() if p.is_file()) if as_files else folder


def getTrainData(as_files: bool = False) -> str | list[str]:
    return _data("train_data", as_files)


def getTestData(as_files: bool = False) -> str | list[str]:
    return _data("test_data", as_files)


def getValData(as_files: bool = False) -> str | list[str]:
    return _data("val_data", as_files)


def getOptimizer(model: nn.Module) -> optim.Optimizer:
    settings = _settings()
    eps = {"eps": settings["epsilon"]} if "epsilon" in settings else {}
    betas = settings.get("beta1", 0.9), settings.get("beta2", 0.999)
    choices: dict[str, tuple[Any, dict[str, Any]]] = {
        "GradientDescent": (optim.SGD, {}),
        "SGD": (optim.SGD, {"momentum": settings.get("momentum", 0)}),
        "Momentum": (optim.SGD, {"momentum": settings.get("momentum", 0.9)}),
        "Adadelta": (optim.Adadelta, eps),
        "Adagrad": (optim.Adagrad, eps),
        "Adam": (optim.Adam, {"betas": betas} | eps),
        "RMSProp": (optim.RMSprop, {"momentum": settings.get("momentum", 0)} | eps),
    }
    kind, options = choices[settings.get("optimizer", "SGD")]
    optimizer: optim.Optimizer = kind(
        model.parameters(), lr=settings.get("base_lr", 0.01), **options
    )
    return optimizer


def getLearningRate(optimizer: optim.Optimizer) -> optim.lr_scheduler.LRScheduler | None:
    """A scheduler for the script to step, or None if the rate does not decay."""
    rate = _settings().get("lr_decay_rate", 0.95)
    return None if rate == 1 else optim.lr_scheduler.ExponentialLR(optimizer, rate)
