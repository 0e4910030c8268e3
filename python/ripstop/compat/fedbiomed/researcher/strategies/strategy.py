"""The base of a user's strategy."""

from typing import Any

from ripstop.errors import UsageError


class Strategy:
    """In version 3.4 it is built with the data, and `sample_nodes` takes only the round."""

    def __init__(self, data: Any = None) -> None:
        self._fds = data
        self._sampling_node_history: dict[int, list[str]] = {}
        self._success_node_history: dict[int, list[str]] = {}
        self._parameters: Any = None

    def sample_nodes(self, from_nodes: Any = None, round_i: int | None = None) -> list[str]:
        raise UsageError(f"{type(self).__name__} needs a method sample_nodes.")

    def refine(self, training_replies: Any, round_i: int) -> Any:
        raise UsageError(f"{type(self).__name__} needs a method refine.")
