"""A researcher's way to the nodes."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from ripstop import runs
from ripstop.errors import RipstopError, UsageError, real_number
from ripstop.federated import _core, console
from ripstop.federated.code import Code, PlanLike

Json = dict[str, Any]
Files = dict[str, _core.File]
Exchange = Callable[[Json, Files, Callable[[Json], object]], tuple[Json, Files]]
"""Takes a `round` message, its parts and a listener, and returns the outcome and its files."""


def listed(name: str, given: str | Iterable[str]) -> list[str]:
    items = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{name} must be a string or a list of them, but is {given!r}.")
    return items


class Hub:
    """The hub that `ripstop researcher --name NAME join` has joined, or else the user's own.

    Args:
        patience_s: How long the hub or a node may be unreachable before it counts as lost. A node
            that is connected may take any time.
    """

    def __init__(self, name: str = "researcher", *, patience_s: float = 60.0) -> None:
        self._home, self._name = runs.home().absolute(), name
        self._patience = timedelta(seconds=real_number("patience_s", patience_s, 0.001, 1e9))

    def search(
        self, tags: str | Iterable[str] = (), *, nodes: Iterable[str] | None = None
    ) -> dict[str, list[dict[str, Any]]]:
        """By online node, its data sets that have all the tags, which may be none.

        Each has `id`, `name`, `kind`, `tags`, `description` and `shape`.
        """
        answers = self._ask({"about": "data", "tags": listed("tags", tags)}, nodes)
        return {node: _data_in(answer) for node, answer in answers.items()}

    def submit(
        self, plan: PlanLike, description: str = "", *, nodes: Iterable[str] | None = None
    ) -> dict[str, str]:
        """Asks the owners of the online nodes to approve a plan, and returns its state at each.

        That is "pending", "approved" or "rejected". The user's own nodes need not be asked.
        """
        answers = self._ask_about(Code.of(plan), str(description), nodes)
        return {node: state_in(answer) for node, answer in answers.items()}

    def _ask_about(self, code: Code, description: str | None, nodes: Iterable[str] | None) -> Json:
        """Without a description, the plan is not submitted."""
        return self._ask(
            {"about": "plan", "source": code.source, "description": description}, nodes
        )

    def _ask(self, question: Json, nodes: Iterable[str] | None, *, strict: bool = False) -> Json:
        named = None if nodes is None else listed("nodes", nodes)
        head = {"type": "question", "question": question, "nodes": named}
        outcome, _ = self._connect(None)(head, {}, console.Progress().hear)
        if "error" in outcome:
            raise RipstopError(console.visible(outcome["error"]))
        answers = dict(sorted(outcome["replies"].items()))
        for node in [node for node, answer in answers.items() if "error" in answer]:
            text = console.visible(f"node {node} cannot answer: {answers.pop(node)['error']}.")
            if strict:
                raise RipstopError(f"{text} Try again, or name the others in nodes.")
            console.say(f"warning: {text}")
        return answers

    def _connect(self, spool: _core.Spool | None) -> Exchange:
        researcher = _core.Researcher(self._home, self._name, spool)
        return lambda head, parts, hear: researcher.request(head, parts, self._patience, hear)

    def _find(self, tags: list[str], nodes: list[str] | None) -> dict[str, dict[str, Any]]:
        """Each node's one data set with these tags."""
        answers = self._ask({"about": "data", "tags": tags}, nodes, strict=True)
        found = {node: _data_in(answer) for node, answer in answers.items()}
        for node, sets in found.items():
            if len(sets) > 1:
                names = " and ".join(repr(data["name"]) for data in sets)
                raise UsageError(f"at node {node}, {names} have the tags {tags}. Add a tag.")
        chosen = {node: sets[0] for node, sets in found.items() if sets}
        if lacking := [node for node in nodes or () if node not in chosen]:
            why = f"has no data set with all of {tags}" if lacking[0] in found else "is not online"
            raise UsageError(f"node {lacking[0]} {why}. Leave it out of nodes.")
        if not chosen:
            offers = self.search()
            known = sorted({tag for sets in offers.values() for d in sets for tag in d["tags"]})
            there = f"Those online have the tags {known}" if offers else "No node is online"
            raise UsageError(f"no node has a data set with all of the tags {tags}. {there}.")
        return chosen


def state_in(answer: Mapping[str, Any]) -> str:
    state = str(answer.get("state"))
    return state if answer.get("needs_approval") or state == "rejected" else "approved"


def _data_in(answer: Mapping[str, Any]) -> list[Json]:
    """A node's malformed entries are its own loss, and do not stop a search."""
    entries = answer.get("data")
    kinds = {"id": str, "name": str, "kind": str, "tags": list, "description": str, "shape": list}
    return [
        entry
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and all(isinstance(entry.get(k), t) for k, t in kinds.items())
        if all(isinstance(tag, str) for tag in entry["tags"])
    ]
