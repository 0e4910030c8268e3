"""The workers of stages.py, which passes a Plan as JSON. PyTorch's also get their rank."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import cross_entropy

import ripstop
from step_time_ripstop import TakeTurns
from turns import Steps, serve

ENGINES = 8
BATCH_SIZE = 4
TOKENS = 64
LAYER = "roberta.encoder.layer."


@dataclass(frozen=True)
class Plan:
    address: str
    """The socket for turns, or the file for notes on memory."""
    stages: int = 2
    cut: int | None = None
    """The second stage's first encoder layer."""
    pipeline: dict[str, Any] | None = None
    weights: str | None = None
    """With these, the model is built on the meta device."""
    steps: int | None = None
    """With these, it measures its memory and takes no turns."""


def roberta() -> Any:
    """With the shapes of roberta-base."""
    config = transformers.RobertaConfig(max_position_embeddings=514, type_vocab_size=1)
    return transformers.RobertaForSequenceClassification(config)


def samples() -> list[dict[str, Any]]:
    tokens = torch.randint(3, 50_000, (1000 * ENGINES * BATCH_SIZE, TOKENS))
    return [{"input_ids": row, "labels": index % 2} for index, row in enumerate(tokens)]


def memory_mb(kind: str) -> float:
    found = re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


class NotePeak(ripstop.Callback):
    def __init__(self) -> None:
        self.peak_mb = 0.0

    def on_step_end(self, trainer: ripstop.Trainer, step: ripstop.Step) -> None:
        self.peak_mb = memory_mb("VmHWM")


def train_with_ripstop(plan: Plan) -> None:
    data = samples()
    with torch.device("meta"):
        roberta()  # The code that this imports is not the model's memory.
    before_mb = memory_mb("VmRSS")
    with torch.device("meta" if plan.weights else "cpu"):
        model = roberta()
    if plan.weights:
        ripstop.load_weights(model, plan.weights)
    peak = NotePeak()
    trainer = ripstop.Trainer(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-5),
        engines=ENGINES,
        callbacks=[peak if plan.steps else TakeTurns(Path(plan.address), plan.stages)],
        stages=plan.stages,
        split_at=None if plan.cut is None else [f"{LAYER}{plan.cut}"],
        pipeline=ripstop.Pipeline(**plan.pipeline) if plan.pipeline else None,
    )
    trainer.fit(data, batch_size=BATCH_SIZE, max_steps=plan.steps)
    if plan.steps:
        with open(plan.address, "a") as notes:
            print(peak.peak_mb - before_mb, memory_mb("VmHWM") - before_mb, file=notes)


class Half(nn.Module):
    """A stage as PyTorch's pipelining wants it: put together by hand."""

    def __init__(self, rank: int, cut: int) -> None:
        super().__init__()
        whole = roberta()
        layers = whole.roberta.encoder.layer
        own = [whole.roberta.embeddings, *layers[:cut]], [*layers[cut:], whole.classifier]
        self.parts = nn.Sequential(*own[rank])

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.parts(x)
        return result


def steps_with_torch(plan: Plan, rank: int) -> Steps:
    assert plan.cut is not None
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{plan.address}.store", rank=rank, world_size=2)
    half = Half(rank, plan.cut)
    loss: Callable[..., Tensor] = cross_entropy
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), ENGINES, loss)
    optimizer = torch.optim.AdamW(half.parameters(), lr=1e-5, fused=True)
    for batch in torch.utils.data.DataLoader(samples(), ENGINES * BATCH_SIZE):  # type: ignore
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(batch["input_ids"])
        else:
            schedule.step(target=batch["labels"])
        optimizer.step()
        yield


if __name__ == "__main__":
    torch.manual_seed(0)
    given = Plan(**json.loads(sys.argv[1]))
    if len(sys.argv) > 2:
        serve(Path(given.address), steps_with_torch(given, int(sys.argv[2])))
    else:
        train_with_ripstop(given)
