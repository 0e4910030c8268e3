"""An Experiment's own copy of its plan, whose model has the present weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from ripstop import federated, randomness
from ripstop.compat.fedbiomed.settings import Settings
from ripstop.compat.fedbiomed.translation import Replies
from ripstop.errors import UsageError, whole_number
from ripstop.federated import _core, files
from ripstop.federated.code import Code
from ripstop.federated.console import say
from ripstop.federated.hub import Hub
from ripstop.federated.plan import Training
from ripstop.federated.recipe import Recipe
from ripstop.tensors import mapped


class PlanHolder(Settings):
    _VERSION: ClassVar[str]
    _code: Code | None = None
    _plan: tuple[Any, nn.Module] | None = None

    def _bare_recipe(self) -> Recipe:
        """Enough to build the plan."""
        assert self._code is not None
        args = {"model_args": self._model_args, "training_args": self._training_args}
        seed = self._training_args.get("random_seed")
        seed = self._seed if seed is None else seed
        seed = whole_number("random_seed", seed, least=0, below=randomness.SEED_LIMIT)
        return Recipe(self._code, args, Training(), federated.FedAvg(), seed)

    def _built(self) -> tuple[Any, nn.Module]:
        assert self._plan is not None
        return self._plan

    def _set_code(self, code: Code | None, *, keep_weights: bool) -> None:
        before, self._code = self._code, code
        try:
            plan: tuple[Any, nn.Module] | None = self._bare_recipe().build() if code else None
            if plan and self._plan and keep_weights:
                self._carry_over(files.weights_of(self._plan[1]), plan[1])
        except BaseException:
            self._code = before
            raise
        if plan:
            type(plan[0].theirs)._code = code
        self._plan = plan

    def _carry_over(self, weights: Mapping[str, Tensor], model: nn.Module) -> None:
        try:
            files.load(model, weights)
        except UsageError as error:
            if self._round > 0:
                way = "Pass keep_weights=False, or make" if self._VERSION == "6" else "Make"
                raise UsageError(f"{error}. {way} a new Experiment.") from None

    def _set_model_args(self, given: Mapping[str, Any], *, keep_weights: bool) -> dict[str, Any]:
        before, self._model_args = self._model_args, dict(given or {})
        try:
            self._set_code(self._code, keep_weights=keep_weights)
        except BaseException:
            self._model_args = before
            raise
        return self._model_args

    def _restore_code(self, code: Code) -> None:
        self._set_code(code, keep_weights=False)
        self._take_round(self._round)

    def _plan_file(self, display: bool) -> str:
        self._built()
        assert self._code is not None
        (path := self._folder / self._code.file_name).write_text(self._code.source, "utf-8")
        if display:
            print(self._code.source)
        return str(path)

    def _plan_states(self, description: str | None) -> Replies:
        self._built()
        assert self._code is not None
        answers = Hub()._ask_about(
            self._code, description, self._fds.node_ids() if self._fds else None
        )
        states = {}
        for node, answer in answers.items():
            state, needed = str(answer.get("state")), bool(answer.get("needs_approval"))
            status = "Not Registered" if state == "unknown" else state.title()
            text = f"the plan is {status.lower()}" + ("" if needed else ", and needs no approval")
            say(f"node {node}: {text}")
            flags = {"approval_obligation": needed, "is_approved": state == "approved"}
            states[node] = {"node_id": node, "success": True, "status": status, "msg": text} | flags
        return states

    def _take_round(self, number: int) -> None:
        stored = _core.parts_after(self._folder, number)["model"]
        files.load(self._built()[1], mapped(stored.path))
        self._round = number
