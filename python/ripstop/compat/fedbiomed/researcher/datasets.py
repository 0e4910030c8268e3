"""Which data set each node trains on."""

from collections.abc import Mapping
from typing import Any

from ripstop.errors import UsageError


class FederatedDataSet:
    """By node, a list with one description in version 3.4, and the description itself in 6."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._data = dict(data)
        for node, given in self._data.items():
            entries = given if isinstance(given, list) else [given]
            if (
                len(entries) != 1
                or not isinstance(entries[0], dict)
                or "dataset_id" not in entries[0]
            ):
                raise UsageError(f"node {node} needs exactly one data set, with its dataset_id.")

    def data(self) -> dict[str, Any]:
        return self._data

    def node_ids(self) -> list[str]:
        return list(self._data)

    def sample_sizes(self) -> list[int]:
        return list(self.shapes().values())

    def shapes(self) -> dict[str, int]:
        """0 for a node that withholds its statistics."""
        return {node: (self._entry(node)["shape"] or [0])[0] for node in self._data}

    def _entry(self, node: str) -> dict[str, Any]:
        if node not in self._data:
            raise UsageError(f"{node!r} is not among the experiment's nodes, {self.node_ids()}.")
        given = self._data[node]
        entry: dict[str, Any] = given[0] if isinstance(given, list) else given
        return entry


FederatedDataset = FederatedDataSet
