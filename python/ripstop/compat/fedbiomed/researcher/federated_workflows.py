"""Version 6's Experiment."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ripstop.compat.fedbiomed import arguments
from ripstop.compat.fedbiomed.common.optimizers import Optimizer
from ripstop.compat.fedbiomed.shipping import code_of
from ripstop.compat.fedbiomed.translation import Replies
from ripstop.compat.fedbiomed.workflow import Workflow
from ripstop.errors import UsageError
from ripstop.federated.code import Code


class Experiment(Workflow):
    _DEFAULTS = arguments.DEFAULTS_6
    _VERSION = "6"

    def __init__(
        self,
        tags: Iterable[str] | str | None = None,
        nodes: Iterable[str] | None = None,
        training_data: Any = None,
        experimentation_folder: str | None = None,
        secagg: Any = False,
        save_breakpoints: bool = False,
        *,
        training_plan_class: Any = None,
        training_args: Mapping[str, Any] | None = None,
        model_args: Mapping[str, Any] | None = None,
        aggregator: Any = None,
        agg_optimizer: Optimizer | None = None,
        node_selection_strategy: Any = None,
        round_limit: int | None = None,
        tensorboard: bool = False,
        retain_full_history: bool = True,
    ) -> None:
        super().__init__(
            tags, nodes, training_data, experimentation_folder, secagg, save_breakpoints
        )
        self._set_up(aggregator, node_selection_strategy, round_limit, tensorboard)
        self.set_agg_optimizer(agg_optimizer)
        self.set_retain_full_history(retain_full_history)
        self.set_training_args(training_args)
        self._model_args = dict(model_args or {})
        self.set_training_plan_class(training_plan_class)

    def training_plan_class(self) -> Any:
        return self._plan_class

    def set_training_plan_class(self, training_plan_class: Any, keep_weights: bool = True) -> Any:
        code = None if training_plan_class is None else code_of(training_plan_class, None)
        self._set_code(code, keep_weights=keep_weights)
        self._plan_class = training_plan_class
        return training_plan_class

    def set_model_args(
        self, model_args: Mapping[str, Any], keep_weights: bool = True
    ) -> dict[str, Any]:
        return self._set_model_args(model_args, keep_weights=keep_weights)

    def training_plan(self) -> Any:
        return None if self._code is None else self._built()[0].theirs

    def training_plan_file(self, display: bool = True) -> str:
        return self._plan_file(display)

    def training_plan_approve(self, description: str = "no description provided") -> Replies:
        return self._plan_states(description)

    def check_training_plan_status(self) -> Replies:
        return self._plan_states(None)

    def agg_optimizer(self) -> Optimizer | None:
        return self._agg_optimizer

    def set_agg_optimizer(self, agg_optimizer: Optimizer | None) -> Optimizer | None:
        if not isinstance(agg_optimizer, Optimizer | None):
            raise UsageError("agg_optimizer must be a fedbiomed.common.optimizers.Optimizer.")
        self._agg_optimizer = agg_optimizer
        return agg_optimizer

    def retain_full_history(self) -> bool:
        return self._history

    def set_retain_full_history(self, retain_full_history_: bool = True) -> bool:
        self._history = bool(retain_full_history_)
        return self._history

    def training_replies(self) -> dict[int, Replies]:
        return self._replies()

    def test_ratio(self) -> Any:
        return self._training_args["test_ratio"]

    def set_test_ratio(self, ratio: float, shuffle_testing_dataset: bool = False) -> Any:
        return self._change(test_ratio=ratio, shuffle_testing_dataset=shuffle_testing_dataset)[0]

    def test_metric(self) -> Any:
        return self._training_args["test_metric"]

    def test_metric_args(self) -> Any:
        return self._training_args["test_metric_args"]

    def set_test_metric(self, metric: Any, **metric_args: Any) -> Any:
        return self._change(test_metric=metric, test_metric_args=metric_args)

    def test_on_local_updates(self) -> Any:
        return self._training_args["test_on_local_updates"]

    def set_test_on_local_updates(self, flag: bool = True) -> Any:
        return self._change(test_on_local_updates=flag)[0]

    def test_on_global_updates(self) -> Any:
        return self._training_args["test_on_global_updates"]

    def set_test_on_global_updates(self, flag: bool = True) -> Any:
        return self._change(test_on_global_updates=flag)[0]

    def _change(self, **changes: Any) -> tuple[Any, ...]:
        self.set_training_args(self._training_args | changes)
        return tuple(changes.values())

    def _restore_code(self, code: Code) -> None:
        super()._restore_code(code)
        self._plan_class = type(self.training_plan())

    def _built(self) -> tuple[Any, nn.Module]:
        if self._code is None:
            raise UsageError("the experiment needs a training_plan_class.")
        return super()._built()

    def _entry_for(self, description: dict[str, Any]) -> Any:
        return description

    def _new_strategy(self, kind: Any) -> Any:
        return kind()

    def _sample(self, nodes: list[str]) -> Any:
        return self._strategy.sample_nodes(from_nodes=nodes, round_i=self._round)

    def _combine(self, model: dict[str, Tensor], replies: Replies) -> Any:
        params, weights, *_ = self._strategy.refine(replies, self._round)
        return self._aggregator.aggregate(
            params,
            weights,
            global_model=model,
            training_plan=self.training_plan(),
            training_replies=replies,
            node_ids=list(replies),
            n_updates=self._training_args["num_updates"],
            n_round=self._round,
        )
