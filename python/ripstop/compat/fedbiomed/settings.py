"""An Experiment's settings, each with its getter and setter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from ripstop.compat.fedbiomed import arguments
from ripstop.compat.fedbiomed.researcher.aggregators import Aggregator, FedAverage
from ripstop.compat.fedbiomed.researcher.datasets import FederatedDataSet
from ripstop.compat.fedbiomed.researcher.environ import environ
from ripstop.compat.fedbiomed.researcher.requests import described
from ripstop.compat.fedbiomed.researcher.secagg import SecureAggregation
from ripstop.compat.fedbiomed.researcher.strategies import DefaultStrategy, Strategy
from ripstop.errors import UsageError, whole_number
from ripstop.federated.hub import Hub, listed


def folder_for(name: str | None) -> Path:
    """Creates it."""
    root = Path(environ["EXPERIMENTS_DIR"])
    if name is not None:
        if Path(name).name != name or name in ("", ".."):
            raise UsageError(f"experimentation_folder must be a name, but is {name!r}.")
        (root / name).mkdir(exist_ok=True)
        return root / name
    for number in count(len(list(root.iterdir()))):
        try:
            (folder := root / f"Experiment_{number:04}").mkdir()
            break
        except FileExistsError:
            continue
    return folder


class Settings(ABC):
    _DEFAULTS: ClassVar[Mapping[str, Any]]

    def __init__(
        self,
        tags: Iterable[str] | str | None,
        nodes: Iterable[str] | None,
        training_data: Any,
        experimentation_folder: str | None,
        secagg: Any,
        save_breakpoints: bool,
    ) -> None:
        self.set_secagg(secagg)
        self._round = 0
        self._seed = arguments.drawn_seed()
        self._fds: FederatedDataSet | None = None
        self._strategy: Any = None
        self._training_args: dict[str, Any] = {}
        self._model_args: dict[str, Any] = {}
        self._tags = None if tags is None else listed("tags", tags)
        self.set_nodes(nodes)
        self.set_training_data(training_data)
        self.set_save_breakpoints(save_breakpoints)
        self._folder = folder_for(experimentation_folder)

    def _set_up(self, aggregator: Any, strategy: Any, limit: int | None, tensorboard: bool) -> None:
        self.set_aggregator(aggregator)
        self.set_strategy(strategy)
        self.set_round_limit(limit)
        self.set_tensorboard(tensorboard)

    @abstractmethod
    def _entry_for(self, description: dict[str, Any]) -> Any:
        """What `training_data` has for a node."""

    @abstractmethod
    def _new_strategy(self, kind: Any) -> Any: ...

    def tags(self) -> list[str] | None:
        return self._tags

    def set_tags(self, tags: Iterable[str] | str | None) -> list[str] | None:
        """Searches again."""
        self._tags = None if tags is None else listed("tags", tags)
        if self._tags is not None:
            self.set_training_data(None)
        return self._tags

    def nodes(self) -> list[str] | None:
        return self._nodes

    def set_nodes(self, nodes: Iterable[str] | None) -> list[str] | None:
        self._nodes = None if nodes is None else listed("nodes", nodes) or None
        return self._nodes

    def training_data(self) -> FederatedDataSet | None:
        return self._fds

    def set_training_data(self, training_data: Any, from_tags: bool = True) -> Any:
        if training_data is None and from_tags and self._tags is not None:
            found = Hub()._find(self._tags, self._nodes)
            training_data = {node: self._entry_for(described(data)) for node, data in found.items()}
        if isinstance(training_data, Mapping):
            training_data = FederatedDataSet(training_data)
        if not isinstance(training_data, FederatedDataSet | None):
            raise UsageError(f"training_data must be a dict by node, but is {training_data!r}.")
        self._fds = training_data
        if self._strategy is not None:
            self._strategy._fds = training_data
        return training_data

    def aggregator(self) -> Any:
        return self._aggregator

    def set_aggregator(self, aggregator: Any = None) -> Any:
        aggregator = aggregator() if isinstance(aggregator, type) else aggregator
        if not isinstance(aggregator, Aggregator | None):
            raise UsageError(f"aggregator must be an Aggregator, but is {aggregator!r}.")
        self._aggregator: Any = aggregator or FedAverage()
        return self._aggregator

    def strategy(self) -> Any:
        return self._strategy

    def set_strategy(self, node_selection_strategy: Any = None) -> Any:
        strategy = node_selection_strategy or DefaultStrategy
        strategy = self._new_strategy(strategy) if isinstance(strategy, type) else strategy
        if not isinstance(strategy, Strategy):
            raise UsageError(f"node_selection_strategy must be a Strategy, but is {strategy!r}.")
        strategy._fds = getattr(strategy, "_fds", None) or self._fds
        self._strategy = strategy
        return strategy

    node_selection_strategy, set_node_selection_strategy = strategy, set_strategy

    def round_current(self) -> int:
        return self._round

    def round_limit(self) -> int | None:
        return self._limit

    def set_round_limit(self, round_limit: int | None) -> int | None:
        if round_limit is not None:
            round_limit = whole_number("round_limit", round_limit, least=self._round)
        self._limit = round_limit
        return round_limit

    def model_args(self) -> dict[str, Any]:
        return self._model_args

    def training_args(self) -> dict[str, Any]:
        return self._training_args

    def set_training_args(self, training_args: Mapping[str, Any] | None) -> dict[str, Any]:
        self._training_args = arguments.completed(training_args, self._DEFAULTS)
        return self._training_args

    def save_breakpoints(self) -> bool:
        return self._save_breakpoints

    def set_save_breakpoints(self, save_breakpoints: bool) -> bool:
        self._save_breakpoints = bool(save_breakpoints)
        return self._save_breakpoints

    def tensorboard(self) -> bool:
        return self._tensorboard

    def set_tensorboard(self, tensorboard: bool) -> bool:
        self._tensorboard = bool(tensorboard)
        return self._tensorboard

    @property
    def secagg(self) -> SecureAggregation:
        return self._secagg

    def set_secagg(self, secagg: bool | SecureAggregation) -> SecureAggregation:
        self._secagg = SecureAggregation._of(secagg)
        return self._secagg

    def experimentation_folder(self) -> str:
        return self._folder.name

    def experimentation_path(self) -> str:
        return str(self._folder)
