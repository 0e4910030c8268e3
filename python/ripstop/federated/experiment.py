"""A model's training across nodes."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from ripstop import randomness, values
from ripstop._core import job_status, new_run_folder
from ripstop.errors import MismatchError, UsageError, one_of, real_number, whole_number
from ripstop.federated import _core, files
from ripstop.federated.aggregators import Aggregator, FedAvg
from ripstop.federated.code import Code, PlanLike
from ripstop.federated.console import say
from ripstop.federated.course import Call, Course
from ripstop.federated.hub import Exchange, Hub, Json, listed
from ripstop.federated.plan import Training
from ripstop.federated.recipe import Recipe
from ripstop.federated.results import Round
from ripstop.tensors import mapped

_DECIDING = ("epochs", "batch_size", "max_batches", "steps", "held_out", "share_buffers", "dp_args")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Who takes part in a round, and how long it waits.

    Args:
        fraction: Of the nodes, drawn for each round under the seed.
        min_nodes: A round with fewer good updates fails. By default it needs all that it asks;
            with `secagg`, up to a third of them may drop out once they have trained.
        deadline_s: After this long, the round goes on without those that are still at work.
    """

    fraction: float = 1.0
    min_nodes: int | None = None
    deadline_s: float | None = None

    def __post_init__(self) -> None:
        checked: Json = {"fraction": real_number("fraction", self.fraction, 1e-9, 1)}
        if self.min_nodes is not None:
            checked["min_nodes"] = whole_number("min_nodes", self.min_nodes, least=1)
        if self.deadline_s is not None:
            checked["deadline_s"] = real_number("deadline_s", self.deadline_s, 0.001, 1e9)
        vars(self).update(checked)


class Experiment:
    """Trains a plan's model on the nodes that have a data set with all of `tags`.

    Each round is saved in `dir`. Given a folder that has rounds, it goes on from the last, with the
    same nodes, and ends with the same bits.

    Args:
        plan: A subclass of `Plan`, or a file as "plan.py" or "plan.py:Name".
        nodes: Only these, and all of them.
        args: For the plan: numbers, strings, containers of them, and small tensors.
        secagg: Let the hub and the researcher see only the sum of the updates.
        seed: By default that of `ripstop.seed`, else 0.
        dir: By default a new folder under runs/.
        keep_models: Keep each round's model, and not only the last.

    Attributes:
        model: Has the weights of the last round. If you change them, the next round starts there.
        dir: The folder, for `ripstop report` and TensorBoard.
    """

    def __init__(
        self,
        plan: PlanLike,
        *,
        tags: str | Iterable[str],
        nodes: Iterable[str] | None = None,
        args: Mapping[str, Any] | None = None,
        training: Training | None = None,
        aggregator: Aggregator | None = None,
        selection: Selection | None = None,
        secagg: bool = False,
        seed: int | None = None,
        dir: str | PathLike[str] | None = None,
        keep_models: bool = False,
        hub: Hub | None = None,
    ) -> None:
        self._tags = sorted(listed("tags", tags))
        self._named = None if nodes is None else sorted(listed("nodes", nodes))
        if not self._tags or self._named == []:
            raise UsageError(f"{'nodes' if self._tags else 'tags'} is empty. Name at least one.")
        self._hub: Hub = _given("hub", hub, Hub, Hub)
        self._selection = _given("selection", selection, Selection, Selection)
        seed = (randomness.script_seed() or 0) if seed is None else seed
        self._recipe = Recipe(
            Code.of(plan),
            dict(args or {}),
            _given("training", training, Training, Training),
            _given("aggregator", aggregator, Aggregator, FedAvg),
            whole_number("seed", seed, least=0, below=randomness.SEED_LIMIT),
            secagg,
        )
        one_of("secagg", secagg, (True, False))
        self._recipe.check()
        self._keep_models = keep_models
        self.model: nn.Module = self._recipe.build()[1]
        self.dir = Path(new_run_folder(sys.argv[0]) if dir is None else dir).absolute()
        self._data: dict[str, str] = {}
        self._announced = False
        self._loaded = 0  # The round that `model` has.
        self._catch_up()
        self._data = self._data or self._nodes_before() or self._find_nodes()
        if (self._selection.min_nodes or 0) > len(self._data):
            raise UsageError(
                f"min_nodes is {self._selection.min_nodes}, but there are only {self.nodes}."
            )

    @property
    def nodes(self) -> list[str]:
        return sorted(self._data)

    @property
    def history(self) -> list[Round]:
        """All rounds in the folder."""
        numbers = range(1, (_core.last_round(self.dir) or 0) + 1)
        return [Round._of(n, _core.read_round(self.dir, n)["replies"]) for n in numbers]

    def run(self, rounds: int, *, on_round: Callable[[Round], object] | None = None) -> list[Round]:
        """Trains until the experiment has had `rounds` in all, and returns its history.

        `on_round` is called after each round has been saved, with `model` up to date. A resume
        does not repeat it, so a change that each round needs belongs in an `Aggregator`.

        Raises:
            RoundFailed: Too few nodes have sent a good update.
        """
        rounds = whole_number("rounds", rounds, least=0)
        with self._opened() as course:
            while course.done < rounds:
                result = course.train(self._recipe, self._call(course.done + 1))
                if on_round is not None:
                    self._catch_up()
                    on_round(result)
                    course.start_from(self.model, self._recipe.aggregator, {})
        return self.history

    def evaluate(self) -> Round:
        """The model on all nodes' held-out samples. The metrics are in the result's `before`."""
        if not self._recipe.training.held_out:
            raise UsageError("the nodes hold no samples out. Give Training(held_out=0.1), say.")
        with self._opened() as course:
            return course.evaluate(self._recipe, self._call(None))

    @contextmanager
    def _opened(self) -> Iterator[Course]:
        with Course.opened(self.dir, self._connect, len(self._data)) as course:
            self._catch_up()
            if not self._announced:
                self._announced, done = True, course.done
                say(f"resuming {self.dir} after round {done}" if done else f"in {self.dir}")
            course.history = self._keep_models
            identity = {"settings": self._settings(), "data": self._data}
            course.start_from(self.model, self._recipe.aggregator, identity)
            course.restore(self._recipe.aggregator)
            try:
                yield course
            finally:
                self._catch_up()

    def _connect(self, spool: _core.Spool) -> Exchange:
        return self._hub._connect(spool)

    def _nodes_before(self) -> dict[str, str]:
        """Of a first round that was cut off. After one that failed, a new search is better."""
        if _core.last_round(self.dir) != 0 or json.loads(job_status(self.dir))["state"] == "failed":
            return {}
        first = _core.read_round(self.dir, 0)
        return dict(first["data"]) if first.get("settings") == self._settings() else {}

    def _find_nodes(self) -> dict[str, str]:
        return {node: data["id"] for node, data in self._hub._find(self._tags, self._named).items()}

    def _call(self, round: int | None) -> Call:
        how, chosen = self._selection, self.nodes
        if round is not None:
            least, seed = how.min_nodes or 1, self._recipe.seed
            chosen = _core.choose_nodes(chosen, how.fraction, least, seed, round)
        data = {node: self._data[node] for node in chosen}
        return Call(data, len(self._data), how.min_nodes, how.deadline_s)

    def _catch_up(self) -> None:
        """With the folder, whoever has written it."""
        if (last := _core.last_round(self.dir) or 0) in (0, self._loaded):
            return
        first = _core.read_round(self.dir, 0)
        for name, value in self._settings().items():
            if (stored := first.get("settings", {}).get(name)) != value:
                raise MismatchError(
                    f"cannot resume {self.dir}: it was trained with {name} = {stored}, and this "
                    f"script has {value}.\nUse the same, or give a new dir."
                )
        files.load(self.model, mapped(_core.parts_after(self.dir, last)["model"].path))
        self._data, self._loaded = first["data"], last

    def _settings(self) -> dict[str, str]:
        """What decides the result, as text. It is stored, so its form can never change."""
        recipe, aggregator = self._recipe, self._recipe.aggregator
        args = values.encode_inline(dict(sorted(recipe.args.items())), "args")
        own = {} if aggregator._is_users() else vars(aggregator)
        settings = {
            "plan": f"{recipe.code.name} {recipe.code.hash}".strip(),
            "args": f"{hashlib.sha256(args.encode()).hexdigest()[:16]} (a hash)",
            "aggregator": f"{type(aggregator).__name__} {json.dumps(own, default=float)}",
            "secagg": bool(recipe.secagg),
            "seed": recipe.seed,
            "fraction": self._selection.fraction,
            "tags": self._tags,
            "nodes": self._named,
        }
        training = {name: getattr(recipe.training, name) for name in _DECIDING}
        return {name: str(value) for name, value in (settings | training).items()}


def _given(name: str, value: Any, kind: type, default: Callable[[], Any]) -> Any:
    if not (value is None or isinstance(value, kind)):
        raise UsageError(f"{name} must be a federated.{kind.__name__}, but is {value!r}.")
    return default() if value is None else value
