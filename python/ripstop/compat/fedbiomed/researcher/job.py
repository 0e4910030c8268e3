"""Version 3.4's training on the researcher's own data."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from ripstop import randomness
from ripstop.compat.fedbiomed import arguments
from ripstop.compat.fedbiomed.researcher.environ import environ
from ripstop.compat.fedbiomed.shipping import code_of
from ripstop.errors import UsageError
from ripstop.federated import files, node_data, task
from ripstop.federated.aggregators import FedAvg
from ripstop.federated.console import Progress
from ripstop.federated.recipe import Recipe
from ripstop.federated.sources import Source
from ripstop.tensors import mapped


class localJob:
    def __init__(
        self,
        dataset_path: str | None = None,
        model_class: Any = "MyTrainingPlan",
        model_path: str | None = None,
        training_args: Mapping[str, Any] | None = None,
        model_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.dataset_path, self.training_args = dataset_path, dict(training_args or {})
        self._code, self._model_args = code_of(model_class, model_path), dict(model_args or {})
        self._trainings, self._seed = 0, arguments.drawn_seed()
        self.model: nn.Module = self._recipe().build()[1]
        self.model_instance = self.model

    def start_training(self) -> None:
        if self.dataset_path is None:
            raise UsageError("a localJob needs a dataset_path.")
        source = Source(node_data.kind_of(path := Path(self.dataset_path)), path)
        recipe, progress = self._recipe(), Progress()
        self._trainings += 1
        with TemporaryDirectory(dir=environ["TMP_DIR"]) as folder, randomness.preserved():
            paths = {name: Path(folder, name) for name in ("model", "update")}
            files.write(paths["model"], files.weights_of(self.model))
            order = {"work": recipe.work(self._trainings), "trains": True, "files": paths}
            task.carry_out(
                order | {"own": recipe.own(self._trainings, "local")},
                lambda plan: plan.load_data(source),
                task.GpuPolicy(offered=True),
                lambda step: progress.hear({"type": "progress", "node": "local", "reply": step}),
            )
            files.load(self.model, mapped(paths["update"]))

    def _recipe(self) -> Recipe:
        given = arguments.completed(self.training_args, arguments.DEFAULTS_3)
        args = {"model_args": self._model_args, "training_args": given}
        training = arguments.training_for(given, self._model_args)
        return Recipe(self._code, args, training, FedAvg(), self._seed)
