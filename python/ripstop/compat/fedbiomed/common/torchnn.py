"""Version 3.4's plan, which is itself the model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ripstop.compat.calls import call
from ripstop.compat.fedbiomed.adapter import Adapter, import_dependencies
from ripstop.federated.discretion import Refusal


class TorchTrainingPlan(nn.Module):
    def __init__(self, model_args: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.optimizer: Optimizer | None = None
        self.dataset_path: str | None = None
        self.device = torch.device("cpu")

    def add_dependency(self, dep: Iterable[str]) -> None:
        import_dependencies(self, dep)

    def set_dataset(self, dataset_path: str) -> None:
        self.dataset_path = dataset_path

    def training_data(self, batch_size: int = 48) -> Any:
        raise Refusal(text="the plan has no method training_data")

    def training_step(self, data: Any, target: Any) -> Tensor:
        raise Refusal(text="the plan has no method training_step")

    @classmethod
    def _as_plan(cls, args: Mapping[str, Any]) -> Adapter:
        return _Adapter(call(cls, args["model_args"]), args)


class _Adapter(Adapter):
    def build_model(self) -> nn.Module:
        model: nn.Module = self.theirs
        return model

    def ask_for_data(self) -> Any:
        return call(self.theirs.training_data, self.training_args["batch_size"])

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        self.theirs.device = next(model.parameters()).device
        if self.theirs.optimizer is None:
            self.theirs.optimizer = torch.optim.Adam(model.parameters(), self.training_args["lr"])
        optimizer: Optimizer = self.theirs.optimizer
        return optimizer
