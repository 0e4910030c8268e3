"""What the Experiments of both generations do."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ripstop import federated
from ripstop.compat.fedbiomed import arguments, breakpoints
from ripstop.compat.fedbiomed.common.optimizers import Optimizer
from ripstop.compat.fedbiomed.plan_holder import PlanHolder
from ripstop.compat.fedbiomed.researcher.aggregators import FedAverage, Scaffold
from ripstop.compat.fedbiomed.researcher.environ import environ
from ripstop.compat.fedbiomed.researcher.secagg import SecureAggregation
from ripstop.compat.fedbiomed.researcher.strategies import DefaultStrategy
from ripstop.compat.fedbiomed.settings import folder_for
from ripstop.compat.fedbiomed.translation import Replies, Translation, translated
from ripstop.errors import UsageError, whole_number
from ripstop.federated import _core
from ripstop.federated.aggregators import Method, Update
from ripstop.federated.code import Code
from ripstop.federated.console import say, show_table
from ripstop.federated.course import Call, Course
from ripstop.federated.hub import Hub
from ripstop.federated.recipe import Recipe
from ripstop.tensors import mapped


class Workflow(PlanHolder):
    _agg_optimizer: Optimizer | None = None
    _history = True

    @abstractmethod
    def _sample(self, nodes: list[str]) -> Any: ...

    @abstractmethod
    def _combine(self, model: dict[str, Tensor], replies: Replies) -> Any:
        """Has the user's strategy and aggregator make the next model."""

    def run(self, rounds: int | None = None, increase: bool = False) -> int:
        """Returns the number of rounds that it has run."""
        if rounds is None and self._limit is None:
            say("warning: there is nothing to run. Give rounds, or set a round_limit.")
            return 0
        wanted = (
            self._limit if rounds is None else self._round + whole_number("rounds", rounds, least=0)
        )
        assert wanted is not None
        if self._limit is not None and wanted > self._limit and increase:
            self._limit = wanted
        last = wanted if self._limit is None else min(wanted, self._limit)
        if last < wanted or last == self._round == self._limit:
            say(f"warning: the round limit is {self._limit}. Use increase=True to go beyond it.")
        return self._run_until(last, test_after=last == self._limit)

    def run_once(self, increase: bool = False, test_after: bool = False) -> int:
        if self._limit is not None and self._round >= self._limit:
            if not increase:
                return self.run(1)
            self._limit = self._round + 1
        return self._run_until(self._round + 1, test_after=test_after)

    def breakpoint(self) -> None:
        if self._round == 0 or self._code is None or self._fds is None:
            raise UsageError("a breakpoint needs at least one round. Run the experiment first.")
        state = {
            "generation": self._VERSION,
            "code": vars(self._code),
            "tags": self._tags,
            "nodes": self._nodes,
            "training_data": self._fds.data(),
            "model_args": self._model_args,
            "training_args": self._training_args,
            "round_limit": self._limit,
            "seed": self._seed,
            "tensorboard": self._tensorboard,
            "history": self._history,
            "save_breakpoints": self._save_breakpoints,
            "secagg": vars(self._secagg),
            "step": self._agg_optimizer and vars(self._agg_optimizer._step),
        }
        breakpoints.save(self._folder, self._round, state, self._aggregator, self._strategy)

    @classmethod
    def load_breakpoint(
        cls,
        breakpoint_folder_path: str | PathLike[str] | None = None,
        *,
        path: str | PathLike[str] | None = None,
    ) -> Self:
        """Without a path, the newest breakpoint."""
        saved = breakpoints.load(breakpoint_folder_path or path)
        state = saved.state
        if state["generation"] != cls._VERSION:
            raise UsageError(f"{saved.path} needs the Experiment of version {state['generation']}.")
        given = {key: state[key] for key in ("tags", "nodes", "training_data", "save_breakpoints")}
        secagg = SecureAggregation(**state["secagg"])
        self = cls(**given, experimentation_folder=saved.continued_in().name, secagg=secagg)
        self._set_up(saved.aggregator, saved.strategy, state["round_limit"], state["tensorboard"])
        self._model_args, self._history = state["model_args"], state["history"]
        self.set_training_args(state["training_args"])
        if state["step"]:
            self._agg_optimizer = Optimizer(1.0)
            self._agg_optimizer._step = replace(self._agg_optimizer._step, **state["step"])
        self._round, self._seed = saved.round, state["seed"]
        self._restore_code(Code(**state["code"]))
        return self

    def set_experimentation_folder(self, experimentation_folder: str | None = None) -> str:
        if (folder := folder_for(experimentation_folder)) != self._folder and self._round:
            _core.copy_rounds(self._folder, _vacated(folder))
        self._folder = folder
        return folder.name

    def info(self) -> None:
        facts = {
            "Tags": self._tags,
            "Nodes": self._fds and self._fds.node_ids(),
            "Aggregator": type(self._aggregator).__name__,
            "Strategy": type(self._strategy).__name__,
            "Secure aggregation": self._secagg.active,
            "Plan": self._code and self._code.name,
            "Model arguments": self._model_args,
            "Training arguments": self._training_args,
            "Rounds": f"{self._round} of {self._limit}",
            "Folder": self._folder,
        }
        show_table(["SETTING", "VALUE"], facts.items())

    def _run_until(self, last: int, *, test_after: bool) -> int:
        if (rounds := last - self._round) == 0:
            return 0
        if self._fds is None:
            raise UsageError("the experiment needs tags or training_data.")
        model = self._built()[1]
        if self._tags and set(self._nodes or ()) - set(self._fds.node_ids()):
            self.set_training_data(None)  # set_nodes has added one since the search.
        nodes = self._nodes or self._fds.node_ids()
        recipe = self._recipe()
        if self._round == 0:
            _vacated(self._folder)
        if self._tensorboard:
            with suppress(FileExistsError):
                link = Path(environ["TENSORBOARD_RESULTS_DIR"], self._folder.name)
                link.symlink_to(self._folder / "tensorboard")
        connect = Hub()._connect
        with Course.opened(
            self._folder, connect, len(nodes), tensorboard=self._tensorboard
        ) as course:
            if course.done != self._round:
                raise UsageError(
                    f"another experiment has gone on in {self._folder}. Load its breakpoint."
                )
            course.history = self._history
            course.start_from(model, recipe.aggregator, {})
            while course.done < last:
                counted = self._train(course, recipe, nodes)
            if test_after and recipe.training.evaluate_before:
                course.evaluate(recipe, self._call(counted, len(nodes)))
        return rounds

    def _train(self, course: Course, recipe: Recipe, nodes: list[str]) -> list[str]:
        """Returns the nodes that were counted."""
        number, call = self._round, self._call(self._sample(nodes), len(nodes))
        try:
            replies = course.train(recipe, call).replies
            self._take_round(number + 1)
        finally:  # Ctrl-C may come between the commit and the end of that.
            if (last := _core.last_round(self._folder) or 0) != self._round:
                self._take_round(last)
        counted = [node for node, reply in replies.items() if not reply.error]
        getattr(self._strategy, "_success_node_history", {}).setdefault(number, counted)
        if self._save_breakpoints:
            self.breakpoint()
        return counted

    def _call(self, sampled: Sequence[str], all_nodes: int) -> Call:
        assert self._fds is not None
        if not (data := {node: self._fds._entry(node)["dataset_id"] for node in sampled}):
            raise UsageError("the strategy has chosen no node.")
        getattr(self._strategy, "_sampling_node_history", {}).setdefault(self._round, list(data))
        least = self._secagg.min_nodes if self._secagg.active else None
        return Call(data, all_nodes, 1 if self._refines() else least and min(least, len(data)))

    def _refines(self) -> bool:
        """Whether the user decides what a failed node means."""
        return type(self._strategy).refine is not DefaultStrategy.refine

    def _recipe(self) -> Recipe:
        given = arguments.completed(self._training_args, self._DEFAULTS)
        step = self._agg_optimizer._step if self._agg_optimizer else None
        method = Method(step=step, proximal=given.get("fedprox_mu") or 0.0)
        by_user = self._refines() or type(self._aggregator).aggregate is not FedAverage.aggregate
        if isinstance(self._aggregator, Scaffold):
            if (
                step
                or self._refines()
                or type(self._aggregator).aggregate is not Scaffold.aggregate
            ):
                raise UsageError(
                    "Scaffold takes no agg_optimizer, and no refine or aggregate of your own."
                )
            scaffold = federated.Scaffold(lr=self._aggregator.server_lr)._method()
            method, by_user = replace(scaffold, proximal=method.proximal), False
        secagg = SecureAggregation._of(self._secagg)
        if secagg.active and (by_user or method.controlled):
            raise UsageError(
                "Scaffold, and a refine or aggregate of your own, need each node's update, and "
                "secagg shows only their sum. Use FedAverage; SecureAggregation(min_nodes=N) goes "
                "on without failed nodes."
            )
        if secagg.active and secagg.clipping_range is not None:
            say("warning: clipping_range has no effect, since Ripstop never clips a weight.")
        aggregator = Translation(method, self._take_updates if by_user else None)
        training = arguments.training_for(given, self._model_args)
        recipe = replace(
            self._bare_recipe(), training=training, aggregator=aggregator, secagg=secagg.active
        )
        recipe.check()
        return recipe

    def _take_updates(
        self, model: dict[str, Tensor], updates: Sequence[Update], raw: Mapping[str, Any]
    ) -> Any:
        assert self._fds is not None
        replies = translated(raw, {node: self._fds._entry(node)["dataset_id"] for node in raw})
        for update in updates:
            replies[update.node]["params"] = update.tensors
        return self._combine(model, replies)

    def _rounds(self) -> range:
        return range(0 if self._history else max(self._round - 1, 0), self._round)

    def aggregated_params(self) -> dict[int, dict[str, Any]]:
        models = {}
        for number in self._rounds():
            record = _core.read_round(self._folder, number + 1)
            if (path := self._folder / "rounds" / record["parts"]["model"]["file"]).exists():
                models[number] = {"params": mapped(path), "params_path": str(path)}
        return models

    def _replies(self) -> dict[int, Replies]:
        records = {number: _core.read_round(self._folder, number + 1) for number in self._rounds()}
        return {number: translated(r["replies"], r["data"]) for number, r in records.items()}


def _vacated(folder: Path) -> Path:
    """An earlier experiment of the same name moves aside."""
    if _core.last_round(folder):
        names = (folder.with_name(f"{folder.name}.{number}") for number in count(1))
        moved = folder.rename(next(name for name in names if not name.exists()))
        say(f"the earlier {folder.name} is now {moved}")
        folder.mkdir()
    return folder
