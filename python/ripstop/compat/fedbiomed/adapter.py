"""What the plans of both generations have in common, as a plan of Ripstop's."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler

from ripstop.compat.fedbiomed import scoring
from ripstop.compat.fedbiomed.arguments import refusal_of_loader_args
from ripstop.compat.fedbiomed.common.datamanager import DataManager
from ripstop.federated import files
from ripstop.federated.code import MODULE_NAME
from ripstop.federated.discretion import Refusal
from ripstop.federated.plan import Plan
from ripstop.federated.sources import Source


def import_dependencies(plan: object, lines: Iterable[str]) -> None:
    names: dict[str, Any] = {}
    for line in lines:
        exec(line, names)
    scope = vars(sys.modules[module := type(plan).__module__])
    # A plan that is built by hand must not change its notebook's names.
    scope.update({n: v for n, v in names.items() if module == MODULE_NAME or n not in scope})


class Adapter(Plan):
    """`args` has `model_args` and `training_args`."""

    def __init__(self, theirs: Any, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.theirs = theirs
        self.training_args: dict[str, Any] = args["training_args"]
        self._given: DataManager | DataLoader[Any] | None = None

    def ask_for_data(self) -> Any:
        return self.theirs.training_data()

    def load_data(self, source: Source) -> Dataset[Any]:
        self.theirs.dataset_path = str(source.path)
        given = self._given = self.ask_for_data()
        if isinstance(given, DataManager):
            return given._dataset_at(source)
        if not isinstance(given, DataLoader):
            raise Refusal(text="training_data must return a DataManager or a DataLoader")
        return given.dataset

    def build_loader(self, data: Dataset[Any], batch_size: int, training: bool) -> Iterable[Any]:
        sent = self.training_args.get("loader_args", {})
        if refusal := refusal_of_loader_args(sent):
            raise Refusal(text=refusal)
        if not isinstance(given := self._given, DataLoader):
            own = given._loader_args if given else {}
        elif sent:
            raise Refusal(text="for loader_args, training_data must return a DataManager")
        elif data is given.dataset:
            return given
        else:
            own = _options_of(given)
        options = {"batch_size": batch_size} | sent | own
        if not training:
            size = self.training_args.get("test_batch_size") or len(data)  # type: ignore[arg-type]
            options = {"batch_size": size, "collate_fn": options.get("collate_fn")}
        return DataLoader(data, **options)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss: Tensor = self.theirs.training_step(*_pair(batch))
        return loss

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, float]:
        return scoring.named(self.theirs.testing_step(*_pair(batch)))

    def evaluate(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float | Tensor]:
        if hasattr(self.theirs, "testing_step"):
            return super().evaluate(model, batches)
        name = self.training_args["test_metric"] or "ACCURACY"
        pairs = [(model(data).cpu(), target.cpu()) for data, target in map(_pair, batches)]
        return {name: scoring.measure(name, pairs, self.training_args["test_metric_args"])}

    def finish(self, model: nn.Module) -> None:
        if hasattr(self.theirs, "postprocess"):
            weights = files.weights_of(model)
            given = self.theirs.postprocess(dict(weights))
            files.load(model, {n: t.to(weights.get(n, t).dtype) for n, t in given.items()})


def _options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """For a loader like it, over some of its samples."""
    if type(loader.sampler) not in (RandomSampler, SequentialSampler) or loader.batch_size is None:
        raise Refusal(text="the plan's DataLoader has a sampler, so its samples cannot be parted")
    names = ("batch_size", "collate_fn", "drop_last", "num_workers")
    shuffle = isinstance(loader.sampler, RandomSampler)
    return {name: getattr(loader, name) for name in names} | {"shuffle": shuffle}


def _pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) in (1, 2):
        return batch[0], (batch[1] if len(batch) == 2 else None)
    raise Refusal(text="each of the plan's samples must be a pair of data and target")
