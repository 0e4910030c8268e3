"""The weighted mean."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from ripstop.compat.fedbiomed.researcher.aggregators.aggregator import Aggregator
from ripstop.compat.fedbiomed.researcher.environ import environ
from ripstop.errors import UsageError, real_number
from ripstop.federated import _core, files
from ripstop.federated.aggregators import Method
from ripstop.tensors import mapped


class FedAverage(Aggregator):
    aggregator_name = "FedAverage"

    def aggregate(
        self, model_params: Any, weights: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        """The hub does this itself, unless a subclass or a strategy needs the updates."""
        if not isinstance(model_params, Mapping):
            numbers = [f"{number:06}" for number in range(len(model_params))]
            model_params = dict(zip(numbers, model_params, strict=True))
            weights = dict(zip(numbers, weights, strict=True))
        if not model_params or model_params.keys() - weights.keys():
            raise UsageError("aggregate needs at least one model, and a weight for each.")
        with TemporaryDirectory(dir=environ["TMP_DIR"]) as folder:
            spool = _core.Spool(Path(folder))
            updates = [
                (node, files.spooled(spool, params), real_number("a weight", weights[node], 0))
                for node, params in model_params.items()
            ]
            first = updates[0][1]
            for node, file, _ in updates:
                if fault := _core.fault_in(file, first):
                    raise UsageError(f"the model of {node} {fault}.")
            mean = _core.aggregate(Method().described([]), {"model": first}, updates, spool)
            return mapped(mean["model"].path)
