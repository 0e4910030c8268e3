"""Questions to the nodes."""

import builtins
from collections.abc import Iterable, Mapping
from typing import Any

from ripstop.federated.console import show_table
from ripstop.federated.hub import Hub

_Found = dict[str, list[dict[str, Any]]]
_TYPES = {"mnist": "default"}


def described(data: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: data[key] for key in ("name", "tags", "description", "shape")}
    return kept | {"data_type": _TYPES.get(data["kind"], data["kind"]), "dataset_id": data["id"]}


class Requests:
    def __init__(self, config: object = None) -> None:
        """Ripstop has only one `config`."""

    def search(self, tags: Iterable[str], nodes: Iterable[str] | None = None) -> _Found:
        found = Hub().search(tags, nodes=nodes or None)
        return {node: builtins.list(map(described, sets)) for node, sets in found.items() if sets}

    def list(self, nodes: Iterable[str] | None = None, verbose: bool = False) -> _Found:
        offers = Hub().search(nodes=nodes or None)
        found = {node: builtins.list(map(described, sets)) for node, sets in offers.items()}
        if verbose:
            keys = ["name", "data_type", "tags", "description", "shape", "dataset_id"]
            rows = ([node, *map(data.get, keys)] for node, sets in found.items() for data in sets)
            show_table(["node", *keys], rows)
        return found

    def ping_nodes(self) -> builtins.list[str]:
        return builtins.list(Hub().search())
