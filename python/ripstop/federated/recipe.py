"""All that decides what a node computes."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from ripstop import randomness, values
from ripstop.errors import UsageError
from ripstop.federated import _core
from ripstop.federated.aggregators import Aggregator
from ripstop.federated.code import Code
from ripstop.federated.plan import Plan, Training


@dataclass(frozen=True)
class Recipe:
    code: Code
    args: Mapping[str, Any]
    training: Training
    aggregator: Aggregator
    seed: int
    secagg: bool = False

    def check(self) -> None:
        method, name = self.aggregator._method(), type(self.aggregator).__name__
        if method.controlled and self.aggregator._is_users():
            raise UsageError("Scaffold cannot have an aggregate of your own. Subclass Aggregator.")
        if method.controlled and (self.training.dp_args or {}).get("type") == "central":
            raise UsageError(
                "Scaffold cannot follow clipped updates. Use the type local, or FedAvg."
            )
        if self.secagg and (self.aggregator._is_users() or method.centre != "weighted mean"):
            raise UsageError(
                f"{name} needs each node's update, and secagg shows only their weighted sum. "
                "Use FedAvg, FedProx or FedAdam."
            )
        if not (self.secagg or self.training.statistics):
            raise UsageError(
                "statistics=False needs secagg=True, for the hub to weigh the updates."
            )

    def work(self, round: int) -> dict[str, Any]:
        """For all nodes. The settings are text, so that they arrive with every bit."""
        method = self.aggregator._method()
        settings = {
            "args": self._encoded_args(),
            "training": asdict(self.training),
            "proximal": method.proximal,
            "controlled": method.controlled,
        }
        return asdict(self.code) | {"round": round, "settings": json.dumps(settings)}

    def own(self, round: int, node: str) -> dict[str, Any]:
        return {
            "seed": _core.training_seed(self.seed, round, node),
            "held_out_seed": _core.held_out_seed(self.seed, node),
        }

    def build(self) -> tuple[Plan, nn.Module]:
        """From what the nodes get, so that what it lacks shows here, with its whole traceback."""
        with randomness.preserved():
            randomness.seed_process(self.seed)
            plan = self.code.build(values.decode_inline(self._encoded_args()))
            return plan, plan.build_model()

    def _encoded_args(self) -> str:
        return values.encode_inline(dict(self.args), "args")
