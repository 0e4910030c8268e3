"""Version 6's plan, which holds its model."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop.compat.calls import call
from ripstop.compat.fedbiomed.adapter import Adapter, import_dependencies
from ripstop.errors import UsageError
from ripstop.federated.discretion import Refusal


class TorchTrainingPlan:
    dataset_path: str | None = None
    _model: nn.Module | None = None
    _optimizer: Optimizer | None = None
    _args: Mapping[str, Any]

    def init_model(self) -> nn.Module:
        raise Refusal(text="the plan has no method init_model")

    def init_optimizer(self) -> Optimizer:
        return torch.optim.Adam(self.model().parameters(), **self.optimizer_args())

    def init_dependencies(self) -> list[str]:
        return []

    def training_data(self) -> Any:
        raise Refusal(text="the plan has no method training_data")

    def training_step(self, data: Any, target: Any) -> Tensor:
        raise Refusal(text="the plan has no method training_step")

    def model(self) -> nn.Module:
        if self._model is None:
            raise UsageError("this plan has no model. Take the plan from exp.training_plan().")
        return self._model

    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    def model_args(self) -> dict[str, Any]:
        args: dict[str, Any] = self._args["model_args"]
        return args

    def training_args(self) -> dict[str, Any]:
        args: dict[str, Any] = self._args["training_args"]
        return args

    def loader_args(self) -> dict[str, Any]:
        return dict(self.training_args()["loader_args"])

    def optimizer_args(self) -> dict[str, Any]:
        return dict(self.training_args()["optimizer_args"])

    def get_model_params(
        self, only_trainable: bool = False, exclude_buffers: bool = True
    ) -> dict[str, Tensor]:
        parameters = dict(self.model().named_parameters(remove_duplicate=False))
        return {
            name: tensor.clone()
            for name, tensor in self.model().state_dict().items()
            if (
                parameters[name].requires_grad or not only_trainable
                if name in parameters
                else not (exclude_buffers or only_trainable)
            )
        }

    def set_model_params(self, params: Mapping[str, Tensor]) -> None:
        if unknown := self.model().load_state_dict(params, strict=False).unexpected_keys:
            raise UsageError(f"the model has no {unknown[0]}.")

    def export_model(self, filename: str | PathLike[str]) -> None:
        torch.save(self.model().state_dict(), filename)

    def import_model(self, filename: str | PathLike[str]) -> None:
        self.set_model_params(torch.load(filename, map_location="cpu", weights_only=True))

    @classmethod
    def _as_plan(cls, args: Mapping[str, Any]) -> Adapter:
        plan = cls()
        plan._args = args
        import_dependencies(plan, plan.init_dependencies())
        plan._model = call(plan.init_model, plan.model_args())
        if not isinstance(plan._model, nn.Module):
            raise Refusal(text="init_model must return an nn.Module")
        return _Adapter(plan, args)


class _Adapter(Adapter):
    theirs: TorchTrainingPlan

    def build_model(self) -> nn.Module:
        return self.theirs.model()

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        optimizer = call(self.theirs.init_optimizer, self.theirs.optimizer_args())
        if not isinstance(optimizer, Optimizer):
            raise Refusal(text="init_optimizer must return an optimizer of torch.optim")
        self.theirs._optimizer = optimizer
        return optimizer
