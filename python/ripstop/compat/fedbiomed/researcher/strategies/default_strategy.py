"""All nodes, each of which must succeed."""

from collections.abc import Mapping
from typing import Any

from ripstop.compat.fedbiomed.researcher.strategies.strategy import Strategy
from ripstop.federated.results import RoundFailed


class DefaultStrategy(Strategy):
    def sample_nodes(self, from_nodes: Any = None, round_i: int | None = None) -> list[str]:
        if from_nodes is None or isinstance(from_nodes, int):  # As version 3.4 calls it.
            return list(self._fds.node_ids())
        return list(from_nodes)

    def refine(self, training_replies: Any, round_i: int) -> Any:
        """The hub does this itself, unless a subclass or an aggregator needs the updates."""
        by_node = isinstance(training_replies, Mapping)
        replies = list(training_replies.values() if by_node else training_replies)
        if failed := {r["node_id"]: {"error": r["msg"]} for r in replies if not r["success"]}:
            raise RoundFailed(f"round {round_i + 1}", "the strategy needs all its nodes", failed)
        total = sum(reply["sample_size"] for reply in replies)
        params = {reply["node_id"]: reply["params"] for reply in replies}
        weights = {reply["node_id"]: reply["sample_size"] / total for reply in replies}
        if by_node:
            return params, weights, total, dict.fromkeys(params)
        return list(params.values()), list(weights.values())
