"""An experiment without a hub, on virtual nodes."""

import os
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from hashlib import sha256
from os import PathLike
from typing import Any

import torch
from torch.utils.data import Dataset

from ripstop import randomness
from ripstop.errors import UsageError, whole_number
from ripstop.federated import _core
from ripstop.federated.aggregators import Aggregator
from ripstop.federated.code import PlanLike
from ripstop.federated.experiment import Experiment, Selection
from ripstop.federated.hub import Exchange
from ripstop.federated.plan import Plan, Training
from ripstop.federated.results import Round
from ripstop.federated.sources import Source
from ripstop.federated.splits import IID, Split
from ripstop.federated.virtual import Share, VirtualNodes

Data = Source | Dataset[Any]


def simulate(
    plan: PlanLike,
    data: Data | Mapping[str, Data],
    *,
    rounds: int,
    nodes: int | None = None,
    split: Split | None = None,
    labels: Sequence[int] | None = None,
    args: Mapping[str, Any] | None = None,
    training: Training | None = None,
    aggregator: Aggregator | None = None,
    selection: Selection | None = None,
    seed: int | None = None,
    dir: str | PathLike[str] | None = None,
    keep_models: bool = False,
    workers: int | None = None,
    on_round: Callable[[Round, torch.nn.Module], object] | None = None,
) -> Experiment:
    """Runs an `Experiment` on this machine, with the nodes' and the hub's own code, and returns it.

    Args:
        data: A `Source`, which the plan loads, or a data set, which takes that step's place. It is
            dealt to the nodes. Or a dict that gives each node its own.
        nodes: 100 by default.
        split: `IID()` by default, `Dirichlet(alpha)` or `Shards(per_node)`.
        labels: What the last two go by. By default each sample's second item.
        workers: Processes, by default one for each core, or 1 on a machine with a GPU.
        on_round: Gets each round and the model after it.
    """
    if selection is not None and getattr(selection, "deadline_s", None) is not None:
        raise UsageError("a simulation has no deadline, since virtual nodes take turns.")
    if isinstance(data, Mapping) and any(given is not None for given in (nodes, split, labels)):
        raise UsageError("a dict of data is dealt already. Leave out nodes, split and labels.")
    if not isinstance(split, Split | None):
        raise UsageError(f"split must be IID, Dirichlet or Shards, but is {split!r}.")
    # Neither CUDA nor autograd's threads for it survive a fork.
    has_gpu = torch.cuda.is_available()
    if workers is None:
        workers = 1 if has_gpu else len(os.sched_getaffinity(0))
    if whole_number("workers", workers, least=1) > 1 and training and training.use_gpu and has_gpu:
        raise UsageError("virtual nodes share a GPU by taking turns. Use workers=1.")
    count = whole_number("nodes", 100 if nodes is None else nodes, least=1)
    experiment = _Simulation(
        partial(_dealt, data, count, split or IID(), labels),
        workers,
        plan,
        tags="simulated",
        args=args,
        training=training,
        aggregator=aggregator,
        selection=selection,
        seed=seed,
        dir=dir,
        keep_models=keep_models,
    )
    experiment.run(rounds, on_round=on_round and (lambda last: on_round(last, experiment.model)))
    return experiment


class _Simulation(Experiment):
    def __init__(
        self,
        deal: Callable[[Callable[[Data, str], Share], int], dict[str, Share]],
        workers: int,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self._deal, self._workers = deal, workers
        self._shares: dict[str, Share] = {}
        super().__init__(*arguments, **options)

    def _settings(self) -> dict[str, str]:
        return super()._settings() | {"shares": _digest(self._virtual().data)}

    def _find_nodes(self) -> dict[str, str]:
        return dict.fromkeys(self._virtual().data, "simulated")

    def _connect(self, spool: _core.Spool) -> Exchange:
        return partial(self._virtual().exchange, spool)

    def _virtual(self) -> VirtualNodes:
        self._shares = self._shares or self._deal(self._load, self._recipe.seed)
        return VirtualNodes(self._shares, self._workers, self.dir)

    def _load(self, data: Data, node: str) -> Share:
        reload = None
        if isinstance(source := data, Source):

            def load(plan: Plan) -> Dataset[Any]:
                with randomness.preserved():
                    randomness.seed_process(_core.held_out_seed(self._recipe.seed, node))
                    return plan.load_data(source)

            data = load(plan := self._recipe.build()[0])
            reload = None if type(plan).load_data is Plan.load_data else load
        if isinstance(data, Source) or not (
            isinstance(data, Sized) and hasattr(data, "__getitem__")
        ):
            raise UsageError(f"data must be a Source or a data set with a length, not {data!r}.")
        return Share(data, reload=reload)


def _dealt(
    data: Data | Mapping[str, Data],
    nodes: int,
    split: Split,
    labels: Sequence[int] | None,
    load: Callable[[Data, str], Share],
    seed: int,
) -> dict[str, Share]:
    if isinstance(data, Mapping):
        if not data:
            raise UsageError("data is an empty dict. Give at least one node its data.")
        for node in data:
            _core.check_name(node)
        return {node: load(own, node) for node, own in data.items()}
    whole = load(data, "")
    shares = split._deal(len(whole), partial(_labels_of, whole.whole, labels), nodes, seed)
    width = len(str(nodes))
    return {
        f"node-{n:0{width}}": replace(whole, indices=share) for n, share in enumerate(shares, 1)
    }


def _labels_of(data: Any, given: Any) -> list[int]:
    try:
        raw = [data[index][1] for index in range(len(data))] if given is None else list(given)
        labels = [int(label) for label in raw]
        if len(labels) == len(data) and all(a == b for a, b in zip(labels, raw, strict=True)):
            return labels
    except (TypeError, ValueError, LookupError, RuntimeError):
        pass
    raise UsageError(
        f"this split needs a whole number for each of {len(data)} samples. Give labels."
    )


def _digest(shares: Mapping[str, Share]) -> str:
    outline = [(node, share.indices or len(share)) for node, share in sorted(shares.items())]
    return f"{len(shares)} nodes, {sha256(repr(outline).encode()).hexdigest()[:16]}"
