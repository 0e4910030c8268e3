"""Version 3.4's Experiment."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from torch import Tensor, nn

from ripstop.compat.fedbiomed import arguments
from ripstop.compat.fedbiomed.researcher import federated_workflows
from ripstop.compat.fedbiomed.researcher.responses import Responses
from ripstop.compat.fedbiomed.shipping import code_of
from ripstop.compat.fedbiomed.translation import Replies
from ripstop.compat.fedbiomed.workflow import Workflow
from ripstop.errors import UsageError
from ripstop.federated.code import Code


class Experiment(Workflow):
    _DEFAULTS = arguments.DEFAULTS_3
    _VERSION = "3.4"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Version 6 has its own Experiment under this name too."""
        if "training_plan_class" in kwargs:
            return federated_workflows.Experiment(*args, **kwargs)  # type: ignore[return-value]
        return super().__new__(cls)

    def __init__(
        self,
        tags: Iterable[str] | str | None = None,
        nodes: Iterable[str] | None = None,
        training_data: Any = None,
        aggregator: Any = None,
        node_selection_strategy: Any = None,
        round_limit: int | None = None,
        model_class: Any = None,
        model_path: str | None = None,
        model_args: Mapping[str, Any] | None = None,
        training_args: Mapping[str, Any] | None = None,
        save_breakpoints: bool = False,
        tensorboard: bool = False,
        experimentation_folder: str | None = None,
        secagg: Any = False,
    ) -> None:
        super().__init__(
            tags, nodes, training_data, experimentation_folder, secagg, save_breakpoints
        )
        self._set_up(aggregator, node_selection_strategy, round_limit, tensorboard)
        self.set_training_args(training_args)
        self._model_args = dict(model_args or {})
        self._set_plan(model_class, model_path)

    def model_class(self) -> Any:
        return self._model_class

    def set_model_class(self, model_class: Any) -> Any:
        self._set_plan(model_class, self._model_path)
        return model_class

    def model_path(self) -> str | None:
        return self._model_path

    def set_model_path(self, model_path: str | None) -> str | None:
        self._set_plan(self._model_class, model_path)
        return model_path

    def set_model_args(self, model_args: Mapping[str, Any]) -> dict[str, Any]:
        return self._set_model_args(model_args, keep_weights=True)

    def set_training_args(
        self, training_args: Mapping[str, Any] | None, reset: bool = True
    ) -> dict[str, Any]:
        return super().set_training_args(
            {**({} if reset else self._training_args), **(training_args or {})}
        )

    def set_job(self) -> None:
        """Every change has taken effect already."""

    def model_instance(self) -> nn.Module:
        return self._built()[1]

    def model_file(self, display: bool = True) -> str:
        return self._plan_file(display)

    def check_model_status(self) -> Responses:
        return Responses(self._plan_states(None).values())

    def training_replies(self) -> dict[int, Any]:
        return {number: self._shaped(replies) for number, replies in self._replies().items()}

    def _set_plan(self, model_class: Any, model_path: str | None) -> None:
        """A name must wait for its file. A plan that is refused leaves the last one in place."""
        waits = model_class is None or (isinstance(model_class, str) and model_path is None)
        self._set_code(None if waits else code_of(model_class, model_path), keep_weights=True)
        self._model_class, self._model_path = model_class, model_path

    def _restore_code(self, code: Code) -> None:
        super()._restore_code(code)
        self._model_class, self._model_path = code.name, self._plan_file(False)

    def _built(self) -> tuple[Any, nn.Module]:
        if self._code is None:
            raise UsageError("the experiment needs a model_class, and for a name a model_path.")
        return super()._built()

    def _entry_for(self, description: dict[str, Any]) -> Any:
        return [description]

    def _new_strategy(self, kind: Any) -> Any:
        return kind(self._fds)

    def _sample(self, nodes: list[str]) -> Any:
        sampled = self._strategy.sample_nodes(self._round)  # From all that have the data.
        return [node for node in sampled if self._nodes is None or node in nodes]

    def _shaped(self, replies: Replies) -> Any:
        return Responses(replies.values())

    def _combine(self, model: dict[str, Tensor], replies: Replies) -> Any:
        params, weights = self._strategy.refine(self._shaped(replies), self._round)
        return self._aggregator.aggregate(params, weights)
