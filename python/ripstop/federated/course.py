"""An experiment's rounds, one after the other. Settings may change from each to the next."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import Any

from torch import Tensor, nn

from ripstop import values
from ripstop.errors import RipstopError, StorageError, UsageError
from ripstop.federated import _core, files
from ripstop.federated.aggregators import Aggregator, Update
from ripstop.federated.console import Progress
from ripstop.federated.hub import Exchange, Files, Json
from ripstop.federated.recipe import Recipe
from ripstop.federated.results import Round, RoundFailed
from ripstop.tensors import mapped

_OWN_PART = "aggregator"  # The tensors of a user's aggregator, which never go to the hub.


@dataclass(frozen=True)
class Call:
    """Who takes part in one round."""

    nodes: Mapping[str, str]
    """The id of each one's data set."""
    all_nodes: int
    min_nodes: int | None
    """By default all must train, and a secure sum then goes on for as long as it can."""
    deadline_s: float | None = None


class Course:
    """Holds the folder and the connection for as long as `opened` lasts."""

    def __init__(self, folder: Path, journal: _core.Journal, exchange: Exchange) -> None:
        self.history = False
        """Whether the models of earlier rounds are kept."""
        self.done = _core.last_round(folder) or 0
        self._folder, self._journal, self._exchange = folder, journal, exchange
        self._progress = Progress()
        self._changed: Files = {}  # By the user, since the last round.
        self._parameters: list[str] = []

    @classmethod
    @contextmanager
    def opened(
        cls,
        folder: Path,
        connect: Callable[[_core.Spool], Exchange],
        nodes: int,
        *,
        tensorboard: bool = True,
    ) -> Iterator["Course"]:
        if (folder / "checkpoints").exists():
            raise StorageError(f"{folder} is a job's run folder. Give the experiment its own dir.")
        journal = _core.Journal(folder, nodes, tensorboard)
        course = None
        try:
            yield (course := cls(folder, journal, connect(journal.spool)))
        except BaseException as error:
            ending = "fail" if isinstance(error, Exception) else "stop"
            with suppress(RipstopError):
                journal.end(ending, str(error).encode(errors="replace").decode())
            raise
        else:
            journal.end("done", "")
        finally:
            if course is not None:  # A traceback would keep the connection and the files.
                del course._exchange, course._changed

    def start_from(self, model: nn.Module, aggregator: Aggregator, identity: Json) -> None:
        """The next round begins with these weights. Before the first, `identity` is stored too."""
        if not (weights := files.weights_of(model)):
            raise UsageError("the plan's model has no weights.")
        self._parameters = sorted(files.parameters_of(model))
        if self.done == 0:
            record, parts = self._saved(aggregator)
            parts["model"] = files.spooled(self._journal.spool, weights)
            self._journal.begin(record | identity | {"id": token_hex(8)}, parts)
        elif not files.holds(model, mapped(self._parts()["model"].path)):
            self._changed = {"model": files.spooled(self._journal.spool, weights)}

    def train(self, recipe: Recipe, call: Call) -> Round:
        what, aggregator, parts = f"round {self.done + 1}", recipe.aggregator, self._parts()
        record, method = self._method(aggregator, call, parts)
        at_hub = None if aggregator._is_users() else method
        replies, changed = self._request(what, recipe, call, parts, trains=True, method=at_hub)
        if at_hub is None:
            aggregator._take_replies(replies)
            result = self._aggregated(what, aggregator, parts["model"], replies, changed)
            changed = _core.aggregate(method, parts, [("", result, 1.0)], self._journal.spool)
        own_record, own_parts = self._saved(aggregator)
        record |= own_record | {"replies": replies, "data": dict(call.nodes)}
        self._journal.commit(record, changed | own_parts, self.history)
        self.done, self._changed = self.done + 1, {}
        self._progress.show(what, outcome := Round._of(self.done, replies))
        return outcome

    def evaluate(self, recipe: Recipe, call: Call) -> Round:
        what, parts = f"the evaluation after round {self.done}", {"model": self._parts()["model"]}
        replies, _ = self._request(what, recipe, call, parts, trains=False, method=None)
        self._journal.log_evaluation(replies)
        self._progress.show(what, outcome := Round._of(self.done, replies))
        return outcome

    def restore(self, aggregator: Any) -> None:
        """Gives a user's aggregator its state after the last round."""
        text = _core.read_round(self._folder, self.done).get("aggregator_state")
        if text is not None and hasattr(aggregator, "load_state_dict"):
            part = _core.parts_after(self._folder, self.done)[_OWN_PART]
            aggregator.load_state_dict(values.decode(text, mapped(part.path)))

    def _saved(self, aggregator: Any) -> tuple[Json, Files]:
        if not hasattr(aggregator, "state_dict"):
            return {}, {}
        tensors: dict[str, Tensor] = {}
        text = values.encode(aggregator.state_dict(), "aggregator", tensors)
        return {"aggregator_state": text}, {_OWN_PART: files.spooled(self._journal.spool, tensors)}

    def _parts(self) -> Files:
        parts = _core.parts_after(self._folder, self.done) | self._changed
        parts.pop(_OWN_PART, None)
        return parts

    def _method(self, aggregator: Aggregator, call: Call, parts: Files) -> tuple[Json, Json]:
        """What to record, and what to tell the core. Drops the `parts` that have no use."""
        method = aggregator._method()
        rule = method.step.rule if method.step else None
        last = _core.read_round(self._folder, self.done)
        steps = last["steps_of_rule"] + 1 if rule and last.get("rule") == rule else 1
        used = {"model", *(["first_moment", "second_moment"] if steps > 1 else [])}
        if method.controlled:
            used |= {"control", *(f"control.{node}" for node in call.nodes)}
        for name in parts.keys() - used:
            del parts[name]
        described = method.described(self._parameters, call.all_nodes, steps)
        return {"rule": rule, "steps_of_rule": steps}, described

    def _request(
        self,
        what: str,
        recipe: Recipe,
        call: Call,
        parts: Files,
        *,
        trains: bool,
        method: Json | None,
    ) -> tuple[Json, Files]:
        number = self.done + trains
        head: Json = {
            "type": "round",
            "experiment": self._id(),
            "work": recipe.work(number),
            "nodes": {n: recipe.own(number, n) | {"data": data} for n, data in call.nodes.items()},
            "trains": trains,
            "least": call.min_nodes or len(call.nodes),
            "deadline_s": call.deadline_s,
            "method": method,
        }
        if recipe.training.dp_args:
            head["work"]["parameters"] = self._parameters
        if recipe.secagg and trains:
            head["least_summed"] = call.min_nodes
        outcome, received = self._exchange(head, parts, self._progress.hear)
        if "error" in outcome:
            raise RoundFailed(what, outcome["error"], outcome["replies"])
        if trains and method is not None and "model" not in received:
            raise RoundFailed(what, "the hub has sent no model", outcome["replies"])
        return outcome["replies"], received

    def _id(self) -> str:
        """A copy of the folder is another experiment."""
        stored = _core.read_round(self._folder, 0)["id"]
        return sha256(stored.encode() + bytes(self._folder.resolve())).hexdigest()[:16]

    def _aggregated(
        self, what: str, aggregator: Aggregator, model: _core.File, replies: Json, single: Files
    ) -> _core.File:
        updates = [
            Update(node, replies[node]["samples"], mapped(file.path))
            for node, file in sorted(single.items())
        ]
        before = mapped(model.path)
        types = {name: tensor.dtype for name, tensor in before.items()}
        given = aggregator.aggregate(before, updates)
        who = f"{type(aggregator).__name__}.aggregate"
        if not (isinstance(given, Mapping) and all(isinstance(t, Tensor) for t in given.values())):
            raise UsageError(f"{who} must return a mapping of names to tensors.")
        typed = {name: _as(tensor, types.get(name, tensor.dtype)) for name, tensor in given.items()}
        result = files.spooled(self._journal.spool, typed)
        if fault := _core.fault_in(result, model):
            raise RoundFailed(what, f"the result of {who} {fault}", replies)
        return result


def _as(tensor: Tensor, dtype: Any) -> Tensor:
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    return (tensor.round() if is_whole and tensor.is_floating_point() else tensor).to(dtype)
