"""One node's part in one round. Real nodes and virtual ones run this same code."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, IterableDataset, Subset

from ripstop import devices, randomness, values
from ripstop.evaluation import evaluating
from ripstop.federated import _core, files
from ripstop.federated.code import Code
from ripstop.federated.corrections import Corrections
from ripstop.federated.discretion import Refusal
from ripstop.federated.plan import Plan, Training, samples_in
from ripstop.tensors import mapped

if TYPE_CHECKING:
    from ripstop.federated.private_sgd import PrivateGradients

Json = dict[str, Any]


@dataclass(frozen=True)
class GpuPolicy:
    offered: bool = False
    forced: bool = False
    number: int | None = None


def code_in(order: Json) -> Code:
    return Code(order["work"]["source"], order["work"]["name"])


def carry_out(
    order: Json,
    load_data: Callable[[Plan], Dataset[Any]],
    policy: GpuPolicy,
    report: Callable[[Json], None],
) -> Json:
    """Writes the update where `order` says, and returns the reply.

    `report` gets the `outline` of the training before it, and then its `progress`.
    """
    settings, own = json.loads(order["work"]["settings"]), order["own"]
    if unknown := settings["training"].keys() - vars(Training()).keys():
        raise Refusal(text=f"its release of Ripstop has no training argument {min(unknown)}")
    training = Training(**settings["training"])
    present = torch.cuda.device_count() if training.use_gpu or policy.forced else 0
    name, warnings = _core.choose_device(
        policy.offered, policy.forced, policy.number, training.use_gpu, present
    )
    device = torch.device(name)
    if device.index is not None:
        torch.cuda.set_device(device)

    # The same seed in each round, so that a plan's own random split is the same too.
    randomness.seed_process(own["held_out_seed"])
    plan = code_in(order).build(values.decode_inline(settings["args"]))
    randomness.seed_process(own["held_out_seed"])
    trained, held_out = _parted(load_data(plan), training.held_out, own["held_out_seed"])
    model = plan.build_model()
    paths = {part: Path(path) for part, path in order["files"].items()}
    files.load(model, start := mapped(paths["model"]))
    task = _Task(plan, model.to(device), training, device, own["seed"])

    reply: Json = {"device": name, "warnings": warnings}
    if training.evaluate_before or not order["trains"]:
        reply["before"] = task.evaluate(held_out)
    if not order["trains"]:
        return reply | {"samples": reply["before"]["samples"]}
    corrections = Corrections(model, start, paths, settings["proximal"], settings["controlled"])
    reply |= task.train(trained, corrections, report)
    warnings += corrections.warnings
    if training.evaluate_after:
        reply["after"] = task.evaluate(held_out)
    plan.finish(model)
    update = files.weights_of(model)
    if not training.share_buffers or training.dp_args:  # No noise covers the buffers.
        shared = files.parameters_of(model)
        update = {name: t if name in shared else start.get(name, t) for name, t in update.items()}
    files.write(paths["update"], update, reach=json.dumps(corrections.reach()))
    return reply


def _parted(data: Dataset[Any], share: float, seed: int) -> tuple[Any, Any]:
    if not isinstance(data, Sized) or (share and isinstance(data, IterableDataset)):
        raise Refusal(text="the plan's data set needs a length, and for held-out samples an index")
    if not share:
        return data, ()
    trained, held_out = _core.hold_out(len(data), share, seed)
    return Subset(data, trained), Subset(data, held_out)


def _private_sgd() -> Any:
    if find_spec("opacus") is None:
        raise Refusal(text="it lacks Opacus, which DP-SGD needs: pip install 'ripstop[privacy]'")
    return import_module("ripstop.federated.private_sgd")


@dataclass(frozen=True)
class _Task:
    plan: Plan
    model: nn.Module
    training: Training
    device: torch.device
    seed: int

    def evaluate(self, data: Any) -> Json:
        if len(data) == 0:
            raise Refusal(text="it has no held-out samples")
        randomness.seed_process(self.seed)
        loader = self.plan.build_loader(data, self.training.batch_size, False)
        with evaluating(self.model):
            batches = (devices.move(batch, self.device) for batch in loader)
            metrics = self.plan.evaluate(self.model, batches)
        return {"samples": len(data), "metrics": {str(n): float(v) for n, v in metrics.items()}}

    def train(self, data: Any, corrections: Corrections, report: Callable[[Json], None]) -> Json:
        if len(data) == 0:
            raise Refusal(text="it has no samples to train on")
        randomness.seed_process(self.seed)
        began = time.perf_counter(), time.process_time()
        optimizer = self.plan.build_optimizer(self.model)
        loader = self.plan.build_loader(data, self.training.batch_size, True)
        self.model.train()
        outline: Json = {"samples": len(data)}
        total: float | Tensor = 0.0
        seen, steps = Counter[int](), 0  # By epoch.
        with ExitStack() as stack:
            private = None
            if (dp := self.training.dp_args) and dp["type"] == "local":
                sgd = _private_sgd()
                loader = sgd.PoissonBatches(loader, data)
                private = stack.enter_context(
                    sgd.private_gradients(self.model, optimizer, loader, dp["sigma"], dp["clip"])
                )
                planned = self._planned_steps(len(loader))
                outline |= {"sigma": dp["sigma"], "batches": len(loader), "steps": planned}
            report({"outline": outline})
            for steps, (epoch, batch) in enumerate(self._batches(loader), 1):
                loss = self._step(optimizer, batch, corrections, private)
                seen[epoch] += (size := 0 if batch is None else samples_in(batch))
                total += loss.double() * size
                if self.training.log_every and steps % self.training.log_every == 0:
                    report({"progress": {"epoch": epoch, "step": steps, "loss": float(loss)}})
        if private is not None:
            outline["steps"] = steps
        if steps:  # How many DP-SGD has really drawn must stay secret.
            expected = private and steps * len(data) // outline["batches"]
            reached = max(seen.values()) if expected is None else expected
            outline["samples"] = min(reached, len(data))
        return {
            "outline": outline,
            "samples": len(data),
            "steps": steps,
            "loss": float(total) / seen.total() if seen.total() else None,
            "training_s": time.perf_counter() - began[0],
            "cpu_s": time.process_time() - began[1],
        }

    def _step(
        self,
        optimizer: Optimizer,
        batch: Any,
        corrections: Corrections,
        private: "PrivateGradients | None",
    ) -> Tensor:
        losses: list[Tensor] = []

        def closure() -> Any:
            if private is not None and losses:
                raise Refusal(text="for DP-SGD, the optimizer must take one gradient in a step")
            self.model.zero_grad()
            loss = torch.zeros(())
            if batch is not None:
                loss = self.plan.loss(self.model, devices.move(batch, self.device))
                loss.backward()
            losses.append(loss.detach().reshape(()))
            if private is not None:
                private.make(0 if batch is None else samples_in(batch))
            corrections.apply(optimizer)
            return loss

        optimizer.step(closure)
        if not losses:
            raise Refusal(text="the plan's optimizer does not call the closure that it is given")
        return losses[0]

    def _planned_steps(self, batches: int) -> int:
        how = self.training
        in_epoch = min(batches, how.max_batches or batches)
        return how.epochs * in_epoch if how.steps is None else how.steps

    def _batches(self, loader: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        how = self.training

        def epochs() -> Iterator[tuple[int, Any]]:
            for epoch in range(1, 1 + (how.epochs if how.steps is None else how.steps)):
                batches = itertools.islice(loader, how.max_batches)
                if not (first := list(itertools.islice(batches, 1))):
                    raise Refusal(text="the plan's loader gives no batch")
                yield from ((epoch, batch) for batch in itertools.chain(first, batches))

        return itertools.islice(epochs(), how.steps)
