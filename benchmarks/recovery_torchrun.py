"""The torchrun contender of recovery.py, which passes the job's folder and the path of its gate.

It saves a checkpoint after every step, so a restart loses as little as it can, and writes `join`
and `step` events as Ripstop does.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from gate import Gate
from launchers import WORKERS
from workloads import WORKLOADS


def train(folder: Path, gate: Gate) -> None:
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    checkpoint, partial = folder / "checkpoint.pt", folder / "checkpoint.partial"

    def log(event: str, **fields: int) -> None:
        with (folder / "events.jsonl").open("a") as events:
            events.write(json.dumps({"time": time.time(), "event": event, **fields}) + "\n")

    # A new store for each restart, so that Gloo never dials the address of a dead worker.
    folder.mkdir(exist_ok=True)
    store = (folder / f"store-{restarts}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORKERS)

    workload = WORKLOADS["cnn"]
    module, dataset = workload.build()
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    first_step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"] + 1
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
    log("join", worker=restarts * WORKERS + rank + 1, pid=os.getpid())

    batches = workload.micro_batches(dataset, rank=rank, workers=WORKERS, first_step=first_step)
    for step, (x, y) in enumerate(batches, first_step):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        if rank == 0:
            log("step", step=step)  # Where Ripstop commits: the gradient is fixed, not yet applied.
        optimizer.step()
        if rank == 0:
            state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({"step": step, **state}, partial)
            partial.replace(checkpoint)
        gate.pass_through()


if __name__ == "__main__":
    train(Path(sys.argv[1]), Gate(Path(sys.argv[2])))
