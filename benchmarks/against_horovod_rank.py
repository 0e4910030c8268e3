"""One rank of against_horovod.py. It also runs on Horovod's Python 3.9 and PyTorch 2.1."""

import json
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import horovod.torch as hvd
import torch
from torch.nn.functional import cross_entropy

from turns import Steps, serve
from workloads import WORKLOADS


def all_reduces(size: int, form: Callable[..., torch.Tensor]) -> Steps:
    tensor = torch.full((size // 4,), float(hvd.rank()))
    if not form(tensor, name="tensor").eq((hvd.size() - 1) / 2).all():
        raise RuntimeError("the average is wrong")
    while True:
        form(tensor, name="tensor")
        yield


def training(distributed: bool) -> Steps:
    workload = WORKLOADS["mlp"]
    model, dataset = workload.build()
    optimizer = torch.optim.AdamW(model.parameters())
    if distributed:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for x, y in workload.micro_batches(dataset, rank=hvd.rank(), workers=hvd.size()):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        yield


def main() -> None:
    folder, cases = Path(sys.argv[1]), sys.argv[2:]
    hvd.init()
    about = {"pid": os.getpid(), "torch": version("torch")}
    (folder / f"rank-{hvd.rank()}.json").write_text(json.dumps(about))
    for case in cases:
        kind, _, size = case.partition("-")
        steps = all_reduces(int(size), getattr(hvd, kind)) if size else training(kind == "mlp")
        serve(folder / case, steps)


if __name__ == "__main__":
    main()
