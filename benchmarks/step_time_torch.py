"""The plain PyTorch contenders of step_time.py."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from launchers import WORKERS
from turns import Steps, serve
from workloads import WORKLOADS, Workload

FLOOR, DEFAULT_DDP, TUNED_DDP = "floor", "default DDP", "tuned DDP"


def floor_steps(workload: Workload, rank: int) -> Steps:
    """Load, forward and backward: no exchange and no update."""
    model, dataset = workload.build()
    for x, y in workload.micro_batches(dataset, rank=rank, workers=WORKERS):
        model.zero_grad()
        cross_entropy(model(x), y).backward()
        yield


def ddp_steps(workload: Workload, rank: int, *, engines: int, tuned: bool) -> Steps:
    """DDP on Gloo, accumulating under `no_sync` when there are more engines than workers."""
    module, dataset = workload.build()
    model = DistributedDataParallel(module, gradient_as_bucket_view=tuned, static_graph=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True if tuned else None)
    batches = workload.micro_batches(dataset, rank=rank, workers=WORKERS)
    share = engines // WORKERS

    def backward() -> None:
        x, y = next(batches)
        (cross_entropy(model(x), y) / share).backward()

    backward()  # A static graph cannot be recorded under no_sync.
    while True:
        optimizer.zero_grad()
        with model.no_sync():
            for _ in range(share - 1):
                backward()
        backward()
        optimizer.step()
        yield


def work(contender: str, workload: str, engines: int, rank: int, address: Path) -> None:
    """Be one worker of a contender until the driver hangs up."""
    if contender == FLOOR:
        serve(address, floor_steps(WORKLOADS[workload], rank))
        return
    store = address.with_suffix(".store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORKERS)
    tuned = contender == TUNED_DDP
    serve(address, ddp_steps(WORKLOADS[workload], rank, engines=engines, tuned=tuned))
    dist.destroy_process_group()
