"""Between Ripstop's aggregators and replies, and Fed-BioMed's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ripstop import federated
from ripstop.federated.aggregators import Method, Update
from ripstop.federated.results import Reply

Replies = dict[str, dict[str, Any]]


class Translation(federated.Aggregator):
    def __init__(self, method: Method, combine: Callable[..., Any] | None) -> None:
        self._own_method, self._combine = method, combine
        self._replies: Mapping[str, Any] = {}

    def aggregate(self, model: dict[str, Tensor], updates: Sequence[Update]) -> Any:
        assert self._combine is not None
        return self._combine(model, updates, self._replies)

    def _method(self) -> Method:
        return self._own_method

    def _is_users(self) -> bool:
        return self._combine is not None

    def _take_replies(self, replies: Mapping[str, Any]) -> None:
        self._replies = replies


def translated(raw: Mapping[str, Any], data: Mapping[str, str]) -> Replies:
    replies = {node: Reply._of(reply) for node, reply in raw.items()}
    return {
        node: {
            "success": reply.error is None,
            "msg": reply.error or "",
            "node_id": node,
            "dataset_id": data[node],
            "sample_size": reply.samples,
            **(
                {}
                if math.isnan(reply.epsilon)
                else {"epsilon": reply.epsilon, "delta": reply.delta}
            ),
            "timing": {
                "rtime_training": reply.training_s,
                "ptime_training": reply.cpu_s,
                "rtime_total": reply.total_s,
            },
        }
        for node, reply in replies.items()
    }
