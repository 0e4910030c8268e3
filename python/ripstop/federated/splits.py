"""Ways to deal one data set to virtual nodes."""

from collections.abc import Callable
from dataclasses import dataclass

from ripstop.errors import real_number, whole_number
from ripstop.federated import _core

Labels = Callable[[], list[int]]


@dataclass(frozen=True)
class IID:
    """Equal shares, at random."""

    def _deal(self, samples: int, labels: Labels, nodes: int, seed: int) -> list[list[int]]:
        return _core.deal_evenly(samples, nodes, seed)


@dataclass(frozen=True)
class Dirichlet:
    """Each label in proportions from Dirichlet(alpha). The lower alpha, the more nodes differ.

    Args:
        min_samples: It draws again until every node has this many.
        capped: A node that has reached the mean size gets no further labels, as in NIID-Bench.
    """

    alpha: float
    min_samples: int = 10
    capped: bool = False

    def _deal(self, samples: int, labels: Labels, nodes: int, seed: int) -> list[list[int]]:
        alpha = real_number("alpha", self.alpha, 1e-9, 1e9)
        least = whole_number("min_samples", self.min_samples, least=1)
        return _core.deal_dirichlet(labels(), nodes, alpha, least, bool(self.capped), seed)


@dataclass(frozen=True)
class Shards:
    """Samples are sorted by label and cut into equal shards, of which each node gets a few."""

    per_node: int = 2

    def _deal(self, samples: int, labels: Labels, nodes: int, seed: int) -> list[list[int]]:
        shards = whole_number("per_node", self.per_node, least=1)
        return _core.deal_shards(labels(), nodes, shards, seed)


Split = IID | Dirichlet | Shards
