"""Train one model across sites that keep their data. docs/federated.md is the manual.

The names in `__all__` are the public interface. The modules behind them are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ripstop.federated.aggregators import (
        Aggregator,
        FedAdam,
        FedAvg,
        FedProx,
        Median,
        Scaffold,
        Update,
    )
    from ripstop.federated.experiment import Experiment, Selection
    from ripstop.federated.hub import Hub
    from ripstop.federated.plan import Plan, Training
    from ripstop.federated.results import Reply, Round, RoundFailed
    from ripstop.federated.simulation import simulate
    from ripstop.federated.sources import Source
    from ripstop.federated.splits import IID, Dirichlet, Shards

__all__ = [
    "IID",
    "Aggregator",
    "Dirichlet",
    "Experiment",
    "FedAdam",
    "FedAvg",
    "FedProx",
    "Hub",
    "Median",
    "Plan",
    "Reply",
    "Round",
    "RoundFailed",
    "Scaffold",
    "Selection",
    "Shards",
    "Source",
    "Training",
    "Update",
    "simulate",
]

# Loaded on first use, so that a hub and a node's commands run without importing torch.
_MODULES = {
    "aggregators": ("Aggregator", "FedAdam", "FedAvg", "FedProx", "Median", "Scaffold", "Update"),
    "experiment": ("Experiment", "Selection"),
    "hub": ("Hub",),
    "plan": ("Plan", "Training"),
    "results": ("Reply", "Round", "RoundFailed"),
    "simulation": ("simulate",),
    "sources": ("Source",),
    "splits": ("IID", "Dirichlet", "Shards"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
