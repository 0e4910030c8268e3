"""Ways to make the next model out of a round's updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ripstop.errors import UsageError, real_number


@dataclass(frozen=True)
class ServerStep:
    """src/federated/method.h describes it."""

    rule: str = "plain"
    rate: float = 1.0
    decay: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    corrects_bias: bool = False


@dataclass(frozen=True)
class Method:
    """What the core does for an aggregator, at the hub and at the nodes."""

    centre: str = "weighted mean"
    step: ServerStep | None = None
    proximal: float = 0.0
    controlled: bool = False

    def described(
        self, parameters: Sequence[str], nodes: int = 0, steps: int = 1
    ) -> dict[str, Any]:
        """For the core, in an experiment of that many `nodes`, and counting this step."""
        step = self.step and vars(self.step) | {"number": steps * self.step.corrects_bias}
        return {
            "centre": self.centre,
            "step": step,
            "controlled_nodes": nodes * self.controlled,
            "parameters": list(parameters),
        }


@dataclass(frozen=True)
class Update:
    """One node's model after its training. It has passed the hub's checks."""

    node: str
    samples: int
    tensors: dict[str, Tensor]


class Aggregator:
    """Subclass it and write `aggregate`, which runs in the researcher's process.

    The researcher then receives each node's update. With `state_dict` and `load_state_dict`, the
    aggregator's own state is saved with each round.
    """

    def aggregate(
        self, model: dict[str, Tensor], updates: Sequence[Update]
    ) -> Mapping[str, Tensor]:
        """Returns the next model's state_dict. `updates` are in the order of the nodes' names."""
        raise UsageError(f"{type(self).__name__} needs a method aggregate.")

    def _method(self) -> Method:
        """After a user's `aggregate`, it is applied to the result as to a single update."""
        return Method()

    def _is_users(self) -> bool:
        return type(self).aggregate is not Aggregator.aggregate

    def _take_replies(self, replies: Mapping[str, Any]) -> None:
        """Before a user's `aggregate`."""


@dataclass(frozen=True)
class FedAvg(Aggregator):
    """The mean, weighted by each node's training samples (McMahan et al., 2017)."""


@dataclass(frozen=True)
class FedProx(Aggregator):
    """FedAvg, where nodes add mu/2 times their squared distance from the model to the loss."""

    mu: float

    def __post_init__(self) -> None:
        self._method()

    def _method(self) -> Method:
        return Method(proximal=real_number("mu", self.mu, 0))


@dataclass(frozen=True, kw_only=True)
class Scaffold(Aggregator):
    """SCAFFOLD with its option II (Karimireddy et al., 2020). All nodes weigh the same."""

    lr: float = 1.0

    def __post_init__(self) -> None:
        self._method()

    def _method(self) -> Method:
        return Method("mean", ServerStep(rate=real_number("lr", self.lr, 0)), controlled=True)


@dataclass(frozen=True, kw_only=True)
class FedAdam(Aggregator):
    """Adam on the server, without bias correction, along FedAvg's step (Reddi et al., 2021)."""

    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-3

    def __post_init__(self) -> None:
        self._method()

    def _method(self) -> Method:
        beta1, beta2 = (real_number("each of betas", beta, 0, 1) for beta in self.betas)
        rate, epsilon = real_number("lr", self.lr, 0), real_number("eps", self.eps, 1e-30)
        return Method(step=ServerStep("adam", rate, 0.0, beta1, beta2, epsilon))


@dataclass(frozen=True)
class Median(Aggregator):
    """The median of each number. A minority of nodes cannot push it beyond the others' values."""

    def _method(self) -> Method:
        return Method("median")
